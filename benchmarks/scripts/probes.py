"""Callbacks for a `trainctl fit` in a process of its own."""

import json
import os
import re
import resource
import time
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
        print(json.dumps(peaks(state.device)) + "\n", end="", flush=True)  # in one write, since every rank prints


class TimeLastEpoch(Callback):
    """Prints the seconds from the start of the last epoch to the end of its last step, and the peaks of memory."""

    def on_step_start(self, state) -> None:
        if state.clock.step_in_epoch == 0:
            self.began = now(state.device)

    def on_step_end(self, state) -> None:
        self.ended = now(state.device)

    def on_fit_end(self, state) -> None:
        print(json.dumps({"seconds": self.ended - self.began, **peaks(state.device)}), flush=True)


def now(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peaks(device: torch.device) -> dict[str, int]:
    """The most bytes that this process has held, by kind of memory."""
    found = {"resident": _resident_peak()}
    if device.type == "cuda":
        found["GPU"] = torch.cuda.max_memory_allocated()
    return found


def _resident_peak() -> int:
    """In bytes. Linux's `ru_maxrss` would start from the size of the parent process."""
    if (status := Path("/proc/self/status")).exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if status.exists() else 1)
