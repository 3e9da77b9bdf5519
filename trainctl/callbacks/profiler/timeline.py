"""Time by phase, as the device spends it, without waiting for the device."""

import time
from collections import defaultdict, deque

import torch


class Timeline:
    """A phase lasts until the next is entered.

    A GPU works behind the process that feeds it, so there the borders are events in its queue, read once it has passed
    them. Time that it stands idle goes to the phase that kept it waiting.
    """

    def __init__(self, device: torch.device, phase: str) -> None:
        self._queued = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._borders: deque[tuple[str, torch.cuda.Event]] = deque()
        self._phase, self._since = phase, time.perf_counter()
        self.enter(phase)

    def enter(self, phase: str) -> None:
        if self._queued:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._borders.append((phase, event))
            self._collect()
            return
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def seconds(self) -> dict[str, float]:
        """Of the phases that have ended."""
        self._collect()
        return dict(self._seconds)

    def _collect(self) -> None:
        borders = self._borders
        while len(borders) > 1 and borders[1][1].query():
            phase, start = borders.popleft()
            self._seconds[phase] += start.elapsed_time(borders[0][1]) / 1000
