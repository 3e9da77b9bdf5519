"""Callbacks for a `trainctl fit` in a process of its own."""

import os

from trainctl import Callback


class ExitAfterFirstStep(Callback):
    def on_step_end(self, state) -> None:
        next(state.model.parameters()).sum().item()  # waits for the device
        print("stepped", flush=True)
        os._exit(0)
