"""How fast a run is going, and how long it has left."""

import time
from collections import deque
from collections.abc import Callable

from trainctl.callbacks.stopwatch import Lap
from trainctl.core.state import State

_SLICES = 100
_WINDOW_SECONDS = 300


class Pace:
    """Measures work, not steps, since an algorithm such as progressive resizing makes later steps dearer."""

    def __init__(self, state: State, lap: Callable[[], Lap]) -> None:
        self._state, self._lap, self._warm = state, lap, False
        self._costs = [state.cost((index + 0.5) / _SLICES) for index in range(_SLICES)]
        self._marks: deque[tuple[float, float, Lap]] = deque()
        self.mark()

    def mark(self) -> None:
        clock, now = self._state.clock, time.monotonic()
        self._marks.append((now, self._work(clock.progress), self._lap()))
        # The first step pays for start-up, so it counts only until there is another.
        if len(self._marks) == 3 and not self._warm:
            self._marks.popleft()
            self._warm = True
        while len(self._marks) > 2 and now - self._marks[1][0] > _WINDOW_SECONDS:
            self._marks.popleft()

    def samples_per_second(self) -> float:
        """While training."""
        lap = self._marks[-1][2].since(self._marks[0][2])
        return lap.samples / max(lap.seconds, 1e-9)

    def seconds_left(self) -> float:
        """With the evaluations and saves still to come, at the rate at which they have come so far."""
        (then, before, _), (now, after, _) = self._marks[0], self._marks[-1]
        clock = self._state.clock
        if clock.max_duration.unit == "sec":
            return max(0.0, clock.max_duration.value - clock.seconds)
        return (now - then) * (self._work(1.0) - after) / (after - before) if after > before else 0.0

    def _work(self, progress: float) -> float:
        whole, part = divmod(progress * _SLICES, 1)
        return sum(self._costs[: int(whole)]) + part * self._costs[min(int(whole), _SLICES - 1)]
