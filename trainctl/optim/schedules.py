"""Learning-rate schedules: pure functions of the clock, which know the run's length by themselves."""

import math
from collections.abc import Sequence
from typing import Annotated

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.hooks import Schedule
from trainctl.core.schema import NonNegative, Positive, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_SLACK = 1e-9
_WHOLE_RUN = Duration.parse("1dur")


class WarmedUp(Schedule):
    """Rises in a line from 0 during `warmup`, then follows `after_warmup`."""

    def __init__(self, warmup: Duration | str | None = None) -> None:
        self.warmup = Duration.parse(warmup or "0ba")

    def __call__(self, clock: Clock) -> float:
        warmup = clock.steps(self.warmup)
        return self.rise(clock.step / warmup) if clock.step < warmup else self.after_warmup(clock, warmup)

    def rise(self, share: float) -> float:
        return share

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        """`warmup` is its length in steps."""
        return 1.0

    def start(self, state: State) -> None:
        """A duration in a unit that never moves would hold the rate at 0."""
        for name, value in vars(self).items():
            for duration in value if isinstance(value, list) else [value]:
                if isinstance(duration, Duration) and (why := state.cannot_count(duration)):
                    raise InputError(f"'scheduler.{name}' is {duration}, but {why}.")
        if _is_after(self.warmup, _WHOLE_RUN, state.clock):
            log.warning(f"'scheduler.warmup' ({self.warmup}) outlasts the run, so the rate never reaches optimizer.lr.")


class ConstantSchedule(WarmedUp):
    """The optimizer's own rate."""


class Decay(WarmedUp):
    """Falls from 1 after the warm-up to `floor` at `length`, along `shape`, and stays there."""

    def __init__(
        self, warmup: Duration | str | None = None, floor: NonNegative = 0.0, length: Duration | str = "1dur"
    ) -> None:
        super().__init__(warmup)
        self.floor, self.length = floor, _positive(length, "length")

    def start(self, state: State) -> None:
        super().start(state)
        if self.length != _WHOLE_RUN and _is_after(self.warmup, self.length, state.clock):
            raise InputError(
                f"'scheduler.length' ({self.length}) counts from the start, so it must outlast the warm-up."
            )

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        span = clock.steps(self.length) - warmup
        share = min(1.0, (clock.step - warmup) / span) if span > 0 else 1.0
        return self.floor + (1 - self.floor) * self.shape(share)

    def shape(self, share: float) -> float:
        raise NotImplementedError


class LinearSchedule(Decay):
    def shape(self, share: float) -> float:
        return 1 - share


class CosineSchedule(Decay):
    def shape(self, share: float) -> float:
        return _cosine(share)


class PolynomialSchedule(Decay):
    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: NonNegative = 0.0,
        length: Duration | str = "1dur",
        power: Positive = 2.0,
    ) -> None:
        super().__init__(warmup, floor, length)
        self.power = power

    def shape(self, share: float) -> float:
        return (1 - share) ** self.power


class OneCycleSchedule(CosineSchedule):
    """Up from `initial` and down to `floor`, both along a cosine (arXiv 1708.07120). Momentum is left alone."""

    def __init__(
        self,
        warmup: Duration | str | None = "0.3dur",
        floor: NonNegative = 4e-6,
        length: Duration | str = "1dur",
        initial: NonNegative = 0.04,
    ) -> None:
        super().__init__(warmup, floor, length)
        self.initial = initial

    def rise(self, share: float) -> float:
        return 1 - (1 - self.initial) * _cosine(share)


class StepSchedule(WarmedUp):
    """Multiplied by `gamma` after every `period`, counted from the start."""

    def __init__(
        self, warmup: Duration | str | None = None, period: Duration | str = "0.3dur", gamma: Positive = 0.1
    ) -> None:
        super().__init__(warmup)
        self.period, self.gamma = _positive(period, "period"), gamma

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self.gamma ** clock.periods(self.period)


class MultiStepSchedule(WarmedUp):
    """Multiplied by `gamma` at each of the `milestones`, counted from the start."""

    def __init__(
        self,
        warmup: Duration | str | None = None,
        milestones: Sequence[Duration | str] = ("0.5dur", "0.75dur"),
        gamma: Positive = 0.1,
    ) -> None:
        super().__init__(warmup)
        self.milestones, self.gamma = [Duration.parse(milestone) for milestone in milestones], gamma

    def start(self, state: State) -> None:
        super().start(state)
        if late := [str(each) for each in self.milestones if _is_after(each, _WHOLE_RUN, state.clock)]:
            log.warning(f"'scheduler.milestones': the run ends before {', '.join(late)}.")

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        # A share of a very short run rounds down to no step at all.
        steps = [max(1, clock.steps(each)) if each.value else 0 for each in self.milestones]
        return self.gamma ** sum(clock.step * (1 + _SLACK) >= each for each in steps)


class ExponentialSchedule(WarmedUp):
    """Falls a little with every step after the warm-up, by the factor `gamma` per `period`."""

    def __init__(
        self, warmup: Duration | str | None = None, period: Duration | str = "1ep", gamma: Positive = 0.9
    ) -> None:
        super().__init__(warmup)
        self.period, self.gamma = _positive(period, "period"), gamma

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self.gamma ** ((clock.step - warmup) / _unrounded(self.period, clock))


class WarmRestartsSchedule(WarmedUp):
    """Cosine cycles, each `growth` times as long as the one before (arXiv 1608.03983).

    The warm-up takes its time from the first cycle, so that the cycles end where they would without it.
    """

    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: NonNegative = 0.0,
        period: Duration | str = "0.25dur",
        growth: Annotated[float, Range(1)] = 1.0,
    ) -> None:
        super().__init__(warmup)
        self.floor, self.period, self.growth = floor, _positive(period, "period"), growth

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        begin, length, now = 0.0, _unrounded(self.period, clock), clock.step * (1 + _SLACK)
        while begin + length <= now:
            longer = int(length * self.growth + _SLACK) if isinstance(length, int) else length * self.growth
            begin += length if longer > length else (now - begin) // length * length or length
            length = longer
        start = max(begin, warmup)
        share = (clock.step - start) / (begin + length - start)
        return self.floor + (1 - self.floor) * _cosine(share)


def _cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


def _positive(given: Duration | str, name: str) -> Duration:
    duration = Duration.parse(given)
    if not duration.value:
        raise InputError(f"'scheduler.{name}' must be more than {duration}.")
    return duration


def _unrounded(period: Duration, clock: Clock) -> float:
    """In steps. Rounding a repeated share down would begin one more cycle just before the end."""
    if period.unit == "dur":
        return period.value * clock.steps(_WHOLE_RUN)
    if period.unit == "ep" and not float(period.value).is_integer():
        return period.value * clock.steps(Duration(1, "ep"))
    return clock.steps(period)


def _is_after(first: Duration, second: Duration, clock: Clock) -> bool:
    """False where that cannot be known beforehand."""
    return clock.steps(second) < clock.steps(first) < math.inf
