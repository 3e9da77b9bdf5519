"""How far a run has come, in every unit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from trainctl.core.duration import Duration, Unit

# Products such as 0.3 * 10 fall a hair short of the whole number that the user meant.
_TOLERANCE = 1e-9
_COUNTERS = ("step", "epoch", "step_in_epoch", "offset", "samples", "tokens", "seconds")


@dataclass
class Clock:
    """The position of a run. Its counts are of completed work, summed over all ranks.

    Attributes:
        step: Optimizer steps.
        epoch: Whole epochs.
        step_in_epoch: Steps of the current epoch.
        samples: Training samples.
        tokens: Training tokens, if the task counts them.
        seconds: Training time, summed over resumes.
    """

    max_duration: Duration
    batch_size: int
    epoch_size: int | None = None  # samples; None for a stream of unknown length
    least_batch: int = 1  # an epoch's leftover below this is dropped
    batch_schedule: list[tuple[Duration, int]] = field(default_factory=list)

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    offset: int = 0  # samples of this epoch's order that are used up: the whole data position
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0

    @property
    def current_batch_size(self) -> int:
        """The batch size that `batch_schedule` gives at this point of the run."""
        if not self.batch_schedule:
            return self.batch_size
        started = [(self.steps(start), size) for start, size in self.batch_schedule if self.reached(start)]
        return max(started)[1] if started else self.batch_size

    def next_batch(self) -> int:
        """Return the number of samples in the next step, or 0 when the epoch has none left."""
        size = self.current_batch_size
        if self.epoch_size is None:
            return size
        left = self.epoch_size - self.offset
        return min(left, size) if left >= min(self.least_batch, size) else 0

    def advance(self, samples: int, tokens: int = 0, ends_epoch: bool = False) -> None:
        """Count a step of `samples` samples and `tokens` tokens, and start the next epoch if this one is over."""
        self.step += 1
        self.step_in_epoch += 1
        self.offset += samples
        self.samples += samples
        self.tokens += tokens
        if ends_epoch or not self.next_batch():
            self.next_epoch()

    def next_epoch(self) -> None:
        self.epoch += 1
        self.step_in_epoch = 0
        self.offset = 0

    @property
    def progress(self) -> float:
        """The fraction of `max_duration` that is done, from 0 to 1. It moves with every step."""
        return min(1.0, self.elapsed(self.max_duration.unit) / self.max_duration.value)

    @property
    def finished(self) -> bool:
        return self.reached(self.max_duration)

    @property
    def total_steps(self) -> int | None:
        """The run's length, where it can be known beforehand."""
        return self._exact_steps(self.max_duration)

    def elapsed(self, unit: Unit) -> float:
        """Return how much of the run is done, in `unit`. Epochs are fractional if their length is known."""
        if unit == "ba":
            return self.step
        if unit == "ep":
            if self.epoch_size is None or not self.step_in_epoch:
                return self.epoch
            left = self._steps_in(self.epoch_size - self.offset, self._size_in_epoch())
            return self.epoch + self.step_in_epoch / (self.step_in_epoch + max(left, 1))
        if unit == "dur":
            return self.progress
        if unit == "sp":
            return self.samples
        return self.tokens if unit == "tok" else self.seconds

    def reached(self, duration: Duration) -> bool:
        """Return whether that much of the run has passed."""
        return self.elapsed(duration.unit) + _TOLERANCE >= duration.value

    def periods(self, interval: Duration) -> int:
        """Return how many whole intervals have passed."""
        return int(self.elapsed(interval.unit) / interval.value + _TOLERANCE)

    def steps(self, duration: Duration) -> float:
        """Return `duration` in optimizer steps, so that a schedule can mix units.

        Where that cannot be known beforehand (tokens, seconds, a batch size that changes) it follows from the pace so
        far. `step / steps(duration)` is then still exactly the fraction of `duration` that has passed.
        """
        exact = self._exact_steps(duration)
        if exact is not None:
            return exact
        elapsed = self.elapsed(duration.unit)
        return duration.value * self.step / elapsed if elapsed else math.inf

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTERS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, state[name])
        if not self.next_batch():  # a new batch size can leave nothing of the epoch
            self.next_epoch()

    def _exact_steps(self, duration: Duration) -> int | None:
        """Return `duration` in steps, or None if that cannot be known beforehand."""
        value = duration.value
        unit = duration.unit
        if unit == "ba" or not value:
            return int(value)
        if unit == "dur":
            total = self._exact_steps(self.max_duration)
            return None if total is None else int(value * total + _TOLERANCE)
        if unit in ("tok", "sec") or self.epoch_size is None or self.batch_schedule:
            return None
        per_epoch = self._steps_in(self.epoch_size, self.batch_size)
        if self.step != self.epoch * per_epoch + self.offset // self.batch_size:
            return None  # the batch size was changed at a resume
        if unit == "ep":
            return math.ceil(value * per_epoch - _TOLERANCE)
        epochs, rest = divmod(int(value), min(self.epoch_size, per_epoch * self.batch_size))
        return epochs * per_epoch + math.ceil(rest / self.batch_size)

    def _steps_in(self, samples: int, size: int) -> int:
        full, leftover = divmod(samples, size)
        return full + 1 if leftover >= self.least_batch else full

    def _size_in_epoch(self) -> int:
        # The schedule is read off the epoch count, so the count cannot in turn ask the schedule.
        return max(1, self.offset // self.step_in_epoch) if self.batch_schedule else self.batch_size


class Every:
    """A trigger that fires once for each `interval` on the clock. It has no state to save."""

    def __init__(self, interval: Duration | None, clock: Clock) -> None:
        self._interval = interval
        self._clock = clock
        self._passed = clock.periods(interval) if interval else 0

    def due(self) -> bool:
        """Return whether another interval has passed since the last call."""
        if self._interval is None:
            return False
        before = self._passed
        self._passed = self._clock.periods(self._interval)
        return self._passed > before
