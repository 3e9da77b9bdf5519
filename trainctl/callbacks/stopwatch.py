"""Timers for training steps and their phases, which never synchronise with the device."""

import time
from collections import defaultdict, deque
from typing import NamedTuple

import torch

from trainctl.core.hooks import Callback
from trainctl.core.state import State


class Timeline:
    """The time spent in each phase, where a phase lasts until the next is entered.

    A GPU runs behind the process that feeds it, so there each boundary is a CUDA event, read once it has completed.
    Time that the GPU is idle goes to the phase that kept it waiting.
    """

    def __init__(self, device: torch.device, phase: str) -> None:
        self._use_events = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: deque[tuple[str, torch.cuda.Event]] = deque()
        self._phase = phase
        self._since = time.perf_counter()
        self.enter(phase)

    def enter(self, phase: str) -> None:
        """End the current phase and start `phase`."""
        if self._use_events:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append((phase, event))
            self._collect()
            return
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase = phase
        self._since = now

    def seconds(self) -> dict[str, float]:
        """Return the seconds by phase, for the phases that have ended."""
        self._collect()
        return dict(self._seconds)

    def _collect(self) -> None:
        events = self._events
        while len(events) > 1 and events[1][1].query():
            phase, start = events.popleft()
            self._seconds[phase] += start.elapsed_time(events[0][1]) / 1000


class Lap(NamedTuple):
    """A stopwatch reading: the totals so far, or the difference between two readings."""

    seconds: float
    waited: float  # seconds that this process waited for batches
    idle: float  # seconds that the GPU was idle between steps; where no GPU is watched it grows as `waited` does
    steps: int
    samples: int
    tokens: int

    def since(self, earlier: "Lap") -> "Lap":
        return Lap._make(now - then for now, then in zip(self, earlier, strict=True))

    @property
    def data_wait_fraction(self) -> float:
        """The fraction of the time lost to waiting for data. A wait costs nothing while the GPU still has work."""
        if self.seconds <= 0:
            return 0.0
        return min(1.0, max(0.0, min(self.waited, self.idle) / self.seconds))


class TimedCallback(Callback):
    """A callback that times training steps and their data loading, without evaluation, logging and saving.

    Its stopwatch stops only where the engine has synchronised with the device, so no queued work is missed.
    """

    def on_fit_start(self, state: State) -> None:
        self._state = state
        self._seconds = 0.0
        self._step_end_time = 0.0
        self._since: float | None = None  # None while it is stopped
        self._waited_at_stop = state.data_seconds
        self._timeline: Timeline | None = None
        self._untracked_wait = 0.0  # waits that the timeline has not seen

    def on_step_start(self, state: State) -> None:
        if self._since is None:
            waited = state.data_seconds - self._waited_at_stop
            self._since = time.perf_counter() - waited
            self._untracked_wait += waited  # the device had nothing to do meanwhile, so it counts in full
        if self._timeline:
            self._timeline.enter("step")

    def on_step_end(self, state: State) -> None:
        self._step_end_time = time.perf_counter()
        if self._timeline:
            self._timeline.enter("between")

    def on_eval_start(self, state: State) -> None:
        self._stop()

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        self._stop()

    def on_save(self, state: State) -> None:
        self._stop()

    def watch_device(self) -> bool:
        """Start measuring the GPU's idle time, at two CUDA events a step. Return whether this call started it."""
        if self._timeline or self._state.device.type != "cuda":
            return False
        self._timeline = Timeline(self._state.device, "stopped")
        self._untracked_wait = self._state.data_seconds
        return True

    def lap(self) -> Lap:
        """Return the totals so far."""
        state = self._state
        clock = self._state.clock
        seconds = self._seconds + (0 if self._since is None else time.perf_counter() - self._since)
        idle = state.data_seconds
        if self._timeline:
            idle = self._untracked_wait + self._timeline.seconds().get("between", 0)
        return Lap(seconds, state.data_seconds, idle, clock.step, clock.samples, clock.tokens)

    def _stop(self) -> None:
        if self._since is not None:
            # Other callbacks may have run since the step ended, but a GPU has been working until now.
            end = self._step_end_time if self._state.device.type == "cpu" else time.perf_counter()
            self._seconds += end - self._since
            self._since = None
            self._waited_at_stop = self._state.data_seconds
            if self._timeline:
                self._timeline.enter("stopped")
