"""One recording by `torch.profiler`, with the engine's phases as its top level."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from trainctl.storage.files import retrying

_OPERATORS = 40


class Trace:
    """Recording starts at once."""

    def __init__(self, device: torch.device, first_step: int, details: bool) -> None:
        self.first_step, self._cuda = first_step, device.type == "cuda"
        self._activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._cuda
        self._profile = profile(
            activities=self._activities, record_shapes=details, profile_memory=details, with_stack=details
        )
        self._range: record_function | None = None
        self._recording = True
        self._profile.start()

    def enter(self, phase: str) -> None:
        self._leave()
        # An evaluation may be thousands of batches, which no viewer would open.
        if self._recording != (phase != "evaluation"):
            self._recording = not self._recording
            self._profile.toggle_collection_dynamic(self._recording, self._activities)
        if self._recording:
            self._range = record_function(phase)
            self._range.__enter__()

    def stop(self) -> None:
        self.enter("other")
        self._leave()
        self._profile.stop()

    def write(self, path: Path) -> None:
        """The trace, and beside it a table of the dearest operators."""
        order = "self_device_time_total" if self._cuda else "self_cpu_time_total"
        table = self._profile.key_averages().table(sort_by=order, row_limit=_OPERATORS)

        def write_table() -> None:
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".txt").write_text(table, encoding="utf-8")

        retrying(write_table, path.with_suffix(".txt"))
        self._profile.export_chrome_trace(str(path))  # torch allows one attempt

    def _leave(self) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None
