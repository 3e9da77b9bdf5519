"""Learning-rate schedules: pure functions of the clock, which know the run's length by themselves."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.hooks import Schedule
from trainctl.core.schema import NonNegative, Positive, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_TOLERANCE = 1e-9
_WHOLE_RUN = Duration.parse("1dur")

DecayFrom = Literal["peak", "start"]


class WarmupSchedule(Schedule):
    """A base for schedules that rise linearly from 0 during `warmup`, then follow `after_warmup`."""

    def __init__(self, warmup: Duration | str | None = None) -> None:
        self.warmup = Duration.parse(warmup or "0ba")

    def __call__(self, clock: Clock) -> float:
        warmup = clock.steps(self.warmup)
        step = self.position(clock)
        return self.rise(step / warmup) if step < warmup else self.after_warmup(clock, warmup)

    def position(self, clock: Clock) -> float:
        """Return the step whose rate applies now."""
        return clock.step

    def rise(self, progress: float) -> float:
        """Return the multiplier at the fraction `progress` of the warm-up."""
        return progress

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        """Return the multiplier after the warm-up, which lasted `warmup` steps."""
        return 1.0

    def start(self, state: State) -> None:
        """Refuse a duration in a unit that the job does not count, which would hold the rate at 0."""
        for name, value in vars(self).items():
            durations = value if isinstance(value, list) else [value]
            for duration in durations:
                if not isinstance(duration, Duration):
                    continue
                if reason := state.cannot_count(duration):
                    raise InputError(f"'scheduler.{name}' is {duration}, but {reason}.")
        if _is_after(self.warmup, _WHOLE_RUN, state.clock):
            log.warning(f"'scheduler.warmup' ({self.warmup}) outlasts the run, so the rate never reaches optimizer.lr.")


class ConstantSchedule(WarmupSchedule):
    """The optimizer's own rate throughout.

    Args:
        warmup: The rate first rises from 0 over this long.
    """


class DecaySchedule(WarmupSchedule):
    """A base for schedules that fall along `shape`, from 1 after the warm-up to `floor` at `length`, and stay there."""

    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: NonNegative = 0.0,
        length: Duration | str = "1dur",
        initial: NonNegative = 0.0,
        interval: Duration | str | None = None,
        decay_from: DecayFrom = "peak",
    ) -> None:
        super().__init__(warmup)
        self.floor = floor
        self.length = _positive(length, "length")
        self.initial = initial
        self.interval = None if interval is None else _positive(interval, "interval")
        self.decay_from = decay_from
        if self.interval and self.warmup.value and not initial:
            raise InputError(
                f"'scheduler.interval' would hold the warm-up's first rate, which is 0, for {self.interval}. "
                "Give the schedule an initial share, such as 0.01, or no warm-up."
            )

    def start(self, state: State) -> None:
        super().start(state)
        if self.length != _WHOLE_RUN and _is_after(self.warmup, self.length, state.clock):
            raise InputError(
                f"'scheduler.length' ({self.length}) counts from the start, so it must outlast the warm-up."
            )

    def position(self, clock: Clock) -> float:
        if self.interval is None:
            return clock.step
        passed = clock.periods(self.interval)
        return passed * _unrounded_steps(self.interval, clock) if passed else 0

    def rise(self, progress: float) -> float:
        return self.initial + (1 - self.initial) * progress

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self.floor + (1 - self.floor) * self.shape(self.decay_progress(clock, warmup))

    def decay_progress(self, clock: Clock, warmup: float) -> float:
        """Return how far the decay has come, from 0 to 1, after a warm-up of `warmup` steps."""
        begin = warmup if self.decay_from == "peak" else 0
        span = clock.steps(self.length) - begin
        return min(1.0, (self.position(clock) - begin) / span) if span > 0 else 1.0

    def shape(self, progress: float) -> float:
        """Return a value that falls from 1 to 0 as `progress` goes from 0 to 1."""
        raise NotImplementedError


class LinearSchedule(DecaySchedule):
    """A straight line from the optimizer's rate down to a floor.

    Args:
        warmup: The rate first rises over this long.
        floor: The last rate, as a fraction of the peak.
        length: When the floor is reached, counted from the start.
        initial: The warm-up's first rate, as a fraction of the peak.
        interval: The rate changes only this often, such as `1ep`. None is every step.
        decay_from: Where the decay begins: at the `peak`, after the warm-up, or at the run's `start`, as in timm, so
            that the warm-up takes the place of its first part.
    """

    def shape(self, progress: float) -> float:
        return 1 - progress


class CosineSchedule(DecaySchedule):
    """Half a cosine from the optimizer's rate down to a floor.

    Args:
        warmup: The rate first rises over this long.
        floor: The last rate, as a fraction of the peak.
        length: When the floor is reached, counted from the start.
        initial: The warm-up's first rate, as a fraction of the peak.
        interval: The rate changes only this often, such as `1ep`. None is every step.
        decay_from: Where the decay begins: at the `peak`, after the warm-up, or at the run's `start`, as in timm, so
            that the warm-up takes the place of its first part.
    """

    def shape(self, progress: float) -> float:
        return _cosine(progress)


class PolynomialSchedule(DecaySchedule):
    """A power curve from the optimizer's rate down to a floor.

    Args:
        warmup: The rate first rises over this long.
        floor: The last rate, as a fraction of the peak.
        length: When the floor is reached, counted from the start.
        power: The exponent. 1 is a straight line, and more falls faster at first.
        initial: The warm-up's first rate, as a fraction of the peak.
        interval: The rate changes only this often, such as `1ep`. None is every step.
        decay_from: Where the decay begins: at the `peak`, after the warm-up, or at the run's `start`, as in timm, so
            that the warm-up takes the place of its first part.
    """

    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: NonNegative = 0.0,
        length: Duration | str = "1dur",
        power: Positive = 2.0,
        initial: NonNegative = 0.0,
        interval: Duration | str | None = None,
        decay_from: DecayFrom = "peak",
    ) -> None:
        super().__init__(warmup, floor, length, initial, interval, decay_from)
        self.power = power

    def shape(self, progress: float) -> float:
        return (1 - progress) ** self.power


class StepSchedule(WarmupSchedule):
    """A rate that drops by a factor at regular intervals.

    Args:
        warmup: The rate first rises from 0 over this long.
        period: The time between drops, counted from the start.
        gamma: Each drop multiplies the rate by this.
    """

    def __init__(
        self, warmup: Duration | str | None = None, period: Duration | str = "0.3dur", gamma: Positive = 0.1
    ) -> None:
        super().__init__(warmup)
        self.period = _positive(period, "period")
        self.gamma = gamma

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self.gamma ** clock.periods(self.period)


class MultiStepSchedule(WarmupSchedule):
    """A rate that drops by a factor at given times.

    Args:
        warmup: The rate first rises from 0 over this long.
        milestones: The times of the drops, counted from the start, in any mix of units.
        gamma: Each drop multiplies the rate by this.
    """

    def __init__(
        self,
        warmup: Duration | str | None = None,
        milestones: Sequence[Duration | str] = ("0.5dur", "0.75dur"),
        gamma: Positive = 0.1,
    ) -> None:
        super().__init__(warmup)
        self.milestones = [Duration.parse(milestone) for milestone in milestones]
        self.gamma = gamma

    def start(self, state: State) -> None:
        super().start(state)
        late = [str(milestone) for milestone in self.milestones if _is_after(milestone, _WHOLE_RUN, state.clock)]
        if late:
            log.warning(f"'scheduler.milestones': the run ends before {', '.join(late)}.")

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        # A fraction of a very short run rounds down to no step at all.
        steps = [max(1, clock.steps(milestone)) if milestone.value else 0 for milestone in self.milestones]
        passed = [step for step in steps if clock.step * (1 + _TOLERANCE) >= step]
        return self.gamma ** len(passed)


class ExponentialSchedule(WarmupSchedule):
    """A rate that shrinks by the same factor in every step after the warm-up.

    Args:
        warmup: The rate first rises from 0 over this long.
        period: The time that `gamma` is given for.
        gamma: Each period multiplies the rate by this.
    """

    def __init__(
        self, warmup: Duration | str | None = None, period: Duration | str = "1ep", gamma: Positive = 0.9
    ) -> None:
        super().__init__(warmup)
        self.period = _positive(period, "period")
        self.gamma = gamma

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self.gamma ** ((clock.step - warmup) / _unrounded_steps(self.period, clock))


class WarmRestartsSchedule(WarmupSchedule):
    """Cosine cycles, each starting again at the optimizer's rate (arXiv 1608.03983).

    Args:
        warmup: The rate first rises from 0 over this long. It takes its time from the first cycle, so that the cycles
            end where they would without it.
        floor: The last rate of a cycle, as a fraction of the peak.
        period: The length of the first cycle.
        growth: Each cycle is this many times as long as the one before.
    """

    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: NonNegative = 0.0,
        period: Duration | str = "0.25dur",
        growth: Annotated[float, Range(1)] = 1.0,
    ) -> None:
        super().__init__(warmup)
        self.floor = floor
        self.period = _positive(period, "period")
        self.growth = growth

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        begin = 0.0
        length = _unrounded_steps(self.period, clock)
        now = clock.step * (1 + _TOLERANCE)
        while begin + length <= now:
            longer = int(length * self.growth + _TOLERANCE) if isinstance(length, int) else length * self.growth
            if longer > length:
                begin += length
            else:  # the cycles no longer grow, so skip all the finished ones at once
                begin += (now - begin) // length * length or length
            length = longer
        start = max(begin, warmup)
        progress = (clock.step - start) / (begin + length - start)
        return self.floor + (1 - self.floor) * _cosine(progress)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _positive(value: Duration | str, name: str) -> Duration:
    duration = Duration.parse(value)
    if not duration.value:
        raise InputError(f"'scheduler.{name}' must be more than {duration}.")
    return duration


def _unrounded_steps(period: Duration, clock: Clock) -> float:
    """Convert a period to steps without rounding.

    Rounding a repeated fraction down would begin one more cycle just before the end.
    """
    if period.unit == "dur":
        return period.value * clock.steps(_WHOLE_RUN)
    if period.unit == "ep" and not float(period.value).is_integer():
        return period.value * clock.steps(Duration(1, "ep"))
    return clock.steps(period)


def _is_after(first: Duration, second: Duration, clock: Clock) -> bool:
    """Return whether `first` ends after `second`, or False if that cannot be known in advance."""
    return clock.steps(second) < clock.steps(first) < math.inf
