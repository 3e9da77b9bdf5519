"""The time that goes into training steps and their data, apart from evaluating, logging and saving."""

import time
from typing import NamedTuple

from trainctl.callbacks.profiler.timeline import Timeline
from trainctl.core.hooks import Callback
from trainctl.core.state import State


class Lap(NamedTuple):
    """Totals so far, or their growth between two readings."""

    seconds: float
    waited: float  # for batches, by this process
    idle: float  # by a GPU, between steps; where no GPU is watched it grows as `waited` does
    steps: int
    samples: int
    tokens: int

    def since(self, earlier: "Lap") -> "Lap":
        return Lap._make(now - then for now, then in zip(self, earlier, strict=True))

    @property
    def data_share(self) -> float:
        """A wait costs nothing while the GPU still has work from the step before."""
        return min(1.0, max(0.0, min(self.waited, self.idle) / self.seconds)) if self.seconds > 0 else 0.0


class Timed(Callback):
    """A callback with a stopwatch. It stops only where the engine has waited for the device, so no work is missed."""

    def on_fit_start(self, state: State) -> None:
        self._state, self._seconds, self._ended = state, 0.0, 0.0
        self._since: float | None = None  # None while it is stopped
        self._waited_at_stop = state.data_seconds
        self._timeline: Timeline | None = None
        self._unwatched = 0.0  # waits that the timeline has not seen

    def on_step_start(self, state: State) -> None:
        if self._since is None:
            waited = state.data_seconds - self._waited_at_stop
            self._since = time.perf_counter() - waited
            self._unwatched += waited  # the device had nothing to do meanwhile, so it counts in full
        if self._timeline:
            self._timeline.enter("step")

    def on_step_end(self, state: State) -> None:
        self._ended = time.perf_counter()
        if self._timeline:
            self._timeline.enter("between")

    def on_eval_start(self, state: State) -> None:
        self._stop()

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        self._stop()

    def on_save(self, state: State) -> None:
        self._stop()

    def watch_device(self) -> bool:
        """From now on, note when a GPU stands idle, at two events a step. Returns whether that is news."""
        if self._timeline or self._state.device.type != "cuda":
            return False
        self._timeline, self._unwatched = Timeline(self._state.device, "stopped"), self._state.data_seconds
        return True

    def lap(self) -> Lap:
        state, clock = self._state, self._state.clock
        seconds = self._seconds + (0 if self._since is None else time.perf_counter() - self._since)
        idle = self._unwatched + self._timeline.seconds().get("between", 0) if self._timeline else state.data_seconds
        return Lap(seconds, state.data_seconds, idle, clock.step, clock.samples, clock.tokens)

    def _stop(self) -> None:
        if self._since is not None:
            # Other callbacks may have had their turn since the step ended, but a GPU has been working until now.
            self._seconds += (self._ended if self._state.device.type == "cpu" else time.perf_counter()) - self._since
            self._since, self._waited_at_stop = None, self._state.data_seconds
            if self._timeline:
                self._timeline.enter("stopped")
