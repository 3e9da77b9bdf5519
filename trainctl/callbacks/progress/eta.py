"""How fast a run is going, and how long it has left."""

import time
from collections import deque
from collections.abc import Callable

from trainctl.callbacks.stopwatch import Lap
from trainctl.core.state import State

_SLICES = 100
_WINDOW_SECONDS = 300


class PaceTracker:
    """An estimate of a run's throughput and remaining time, from the last five minutes.

    It measures work, not steps, since an algorithm such as progressive resizing makes later steps more expensive.
    """

    def __init__(self, state: State, lap: Callable[[], Lap]) -> None:
        self._state = state
        self._lap = lap
        self._past_start_up = False
        self._costs = [state.cost((index + 0.5) / _SLICES) for index in range(_SLICES)]
        self._marks: deque[tuple[float, float, Lap]] = deque()  # wall time, work done and stopwatch reading
        self.mark()

    def mark(self) -> None:
        """Record the current progress, and drop the records that have left the window."""
        clock = self._state.clock
        now = time.monotonic()
        self._marks.append((now, self._work(clock.progress), self._lap()))
        # The first step pays for start-up, so it counts only until there is another.
        if len(self._marks) == 3 and not self._past_start_up:
            self._marks.popleft()
            self._past_start_up = True
        while len(self._marks) > 2 and now - self._marks[1][0] > _WINDOW_SECONDS:
            self._marks.popleft()

    def samples_per_second(self) -> float:
        """Return the throughput of the training steps alone."""
        lap = self._marks[-1][2].since(self._marks[0][2])
        return lap.samples / max(lap.seconds, 1e-9)

    def seconds_left(self) -> float:
        """Estimate the time left, with evaluations and saves at the rate at which they have come so far."""
        start_time, start_work, _ = self._marks[0]
        end_time, end_work, _ = self._marks[-1]
        clock = self._state.clock
        if clock.max_duration.unit == "sec":
            return max(0.0, clock.max_duration.value - clock.seconds)
        if end_work <= start_work:
            return 0.0
        return (end_time - start_time) * (self._work(1.0) - end_work) / (end_work - start_work)

    def _work(self, progress: float) -> float:
        """Return the summed cost of the run up to the fraction `progress`."""
        whole, part = divmod(progress * _SLICES, 1)
        return sum(self._costs[: int(whole)]) + part * self._costs[min(int(whole), _SLICES - 1)]
