"""The durations that algorithms take: checking them against the job, and following them."""

import math

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.state import State
from trainctl.utils.errors import InputError

EPOCH = Duration(1, "ep")


def positive(given: Duration | str, key: str) -> Duration:
    duration = Duration.parse(given)
    if not duration.value:
        raise InputError(f"'{key}' must be longer than {duration}.")
    return duration


def require_countable(state: State, name: str, **durations: Duration) -> None:
    for key, duration in durations.items():
        if why := state.cannot_count(duration):
            raise InputError(f"'algorithm.{name}.{key}' is {duration}, but {why}.")


def in_steps(clock: Clock, duration: Duration) -> float:
    """Like `Clock.steps`, but not rounded to whole steps."""
    if duration.value and duration.unit in ("dur", "ep"):
        return duration.value * clock.steps(clock.max_duration if duration.unit == "dur" else EPOCH)
    return clock.steps(duration)


def share_of_run(clock: Clock, duration: Duration) -> float:
    """It is 1 until the pace shows how two units compare."""
    if duration.unit == "dur":
        return duration.value
    share = in_steps(clock, duration) / clock.steps(clock.max_duration)
    return share if math.isfinite(share) else 1.0


def planned(state: State, *durations: Duration) -> list[int] | None:
    """The steps after which each duration and then the run will be over, if that can be known beforehand.

    A `fast_dev_run` has no plan, since it is too short for any algorithm's timing and must not be refused for that.
    """
    steps = [in_steps(state.clock, duration) for duration in (*durations, state.clock.max_duration)]
    if state.settings.debug.fast_dev_run or not all(map(math.isfinite, steps)):
        return None
    return [math.ceil(each - 1e-9) for each in steps]


def updates_between(clock: Clock, first: int, last: int, interval: Duration) -> int:
    """How many of the steps from `first` to `last` complete an `interval`."""
    every = max(1.0, in_steps(clock, interval))
    return int(last / every + 1e-9) - int(max(0, first - 1) / every + 1e-9)
