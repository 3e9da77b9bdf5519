"""One recording by `torch.profiler`, with the engine's phases as its top level."""

import os
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from trainctl.storage.files import cause
from trainctl.utils.messages import log

_TABLE_ROWS = 40


class Trace:
    """A `torch.profiler` recording, which starts as soon as it is constructed."""

    def __init__(self, device: torch.device, first_step: int, details: bool) -> None:
        self.first_step = first_step
        self._cuda = device.type == "cuda"
        if not self._cuda:  # else torch's recorder reports it as an error that it finds no GPU
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        activities = [ProfilerActivity.CPU]
        if self._cuda:
            activities.append(ProfilerActivity.CUDA)
        self._profile = profile(
            activities=activities, record_shapes=details, profile_memory=details, with_stack=details
        )
        self._range: record_function | None = None
        self._profile.start()

    def enter(self, phase: str) -> None:
        """End the current top-level range and start one named `phase`."""
        self._leave()
        self._range = record_function(phase)
        self._range.__enter__()

    def stop(self) -> None:
        self._leave()
        self._profile.stop()

    def write(self, path: Path) -> bool:
        """Write the trace, and beside it a table of the slowest operators. Return whether that worked.

        A failure is only a warning, since it must not end the run.
        """
        order = "self_device_time_total" if self._cuda else "self_cpu_time_total"
        try:
            path.parent.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(path))
            path.stat()  # torch raises nothing if it could not write
            table = self._profile.key_averages().table(sort_by=order, row_limit=_TABLE_ROWS)
            path.with_suffix(".txt").write_text(table, encoding="utf-8")
        except OSError as error:
            log.warning(f"Could not write {path}: {cause(error)}.")
            return False
        return True

    def _leave(self) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None
