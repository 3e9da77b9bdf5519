"""Callbacks for a `trainctl fit` in a process of its own."""

import json
import os
import re
import resource
from pathlib import Path

import torch

from trainctl import Callback


class ExitAfterFirstStep(Callback):
    def on_step_end(self, state) -> None:
        next(state.model.parameters()).sum().item()  # waits for the device
        print("stepped", flush=True)
        os._exit(0)


class PrintPeaks(Callback):
    def on_fit_end(self, state) -> None:
        peaks = {"resident": _resident_peak()}
        if state.device.type == "cuda":
            peaks["GPU"] = torch.cuda.max_memory_allocated()
        print(json.dumps(peaks), flush=True)


def _resident_peak() -> int:
    """In bytes. Linux's `ru_maxrss` would start from the size of the parent process."""
    if (status := Path("/proc/self/status")).exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if status.exists() else 1)
