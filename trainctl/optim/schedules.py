"""Learning-rate schedules: pure functions of the clock, which know the run's length by themselves."""

import math

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.errors import InputError
from trainctl.core.hooks import Schedule
from trainctl.core.messages import log
from trainctl.core.schema import NonNegative
from trainctl.core.state import State


class WarmedUp(Schedule):
    """Rises in a line from 0 during `warmup`, then follows `after_warmup`."""

    def __init__(self, warmup: Duration | str | None = None) -> None:
        self.warmup = Duration.parse(warmup or "0ba")

    def __call__(self, clock: Clock) -> float:
        warmup = clock.steps(self.warmup)
        return clock.step / warmup if clock.step < warmup else self.after_warmup(clock, warmup)

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        """`warmup` is its length in steps."""
        return 1.0

    def start(self, state: State) -> None:
        """A duration in a unit that never moves would hold the rate at 0."""
        for name, value in vars(self).items():
            for duration in value if isinstance(value, list) else [value]:
                if isinstance(duration, Duration) and (why := state.cannot_count(duration)):
                    raise InputError(f"'scheduler.{name}' is {duration}, but {why}.")
        if state.clock.total_steps and state.clock.total_steps < state.clock.steps(self.warmup) < math.inf:
            log.warning(f"'scheduler.warmup' ({self.warmup}) outlasts the run, so the rate never reaches optimizer.lr.")


class ConstantSchedule(WarmedUp):
    """The optimizer's own rate."""


class Decay(WarmedUp):
    """Falls from 1 after the warm-up to `floor` at `length`, along `shape`, and stays there."""

    def __init__(
        self, warmup: Duration | str | None = None, floor: NonNegative = 0.0, length: Duration | str = "1dur"
    ) -> None:
        super().__init__(warmup)
        self.floor, self.length = floor, Duration.parse(length)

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
        return (1 + math.cos(math.pi * share)) / 2
