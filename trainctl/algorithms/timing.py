"""Helpers that check an algorithm's durations against the job and convert them to steps."""

import math

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.state import State
from trainctl.utils.errors import InputError

EPOCH = Duration(1, "ep")


def positive(value: Duration | str, key: str) -> Duration:
    """Parse the duration at the config key `key`, and raise `InputError` if it is zero."""
    duration = Duration.parse(value)
    if not duration.value:
        raise InputError(f"'{key}' must be longer than {duration}.")
    return duration


def require_countable(state: State, name: str, **durations: Duration) -> None:
    """Raise `InputError` for a duration in a unit that this job does not count, such as tokens for images."""
    for key, duration in durations.items():
        if reason := state.cannot_count(duration):
            raise InputError(f"'algorithm.{name}.{key}' is {duration}, but {reason}.")


def in_steps(clock: Clock, duration: Duration) -> float:
    """Convert a duration to steps like `Clock.steps`, but without rounding to whole steps."""
    if duration.value and duration.unit in ("dur", "ep"):
        return duration.value * clock.steps(clock.max_duration if duration.unit == "dur" else EPOCH)
    return clock.steps(duration)


def fraction_of_run(clock: Clock, duration: Duration) -> float:
    """Convert a duration to a fraction of the run.

    Returns 1 while the ratio of the two units is unknown, which it is until the run's speed has been measured.
    """
    if duration.unit == "dur":
        return duration.value
    fraction = in_steps(clock, duration) / clock.steps(clock.max_duration)
    return fraction if math.isfinite(fraction) else 1.0


def planned_steps(state: State, *durations: Duration) -> list[int] | None:
    """Return the step at which each duration ends, followed by the run's last step.

    Returns None if they cannot be known in advance, and for a `fast_dev_run`, which is too short for any algorithm's
    timing and must not be refused for that.
    """
    steps = [in_steps(state.clock, duration) for duration in (*durations, state.clock.max_duration)]
    if state.settings.debug.fast_dev_run or not all(map(math.isfinite, steps)):
        return None
    return [math.ceil(step - 1e-9) for step in steps]


def updates_between(clock: Clock, first: int, last: int, interval: Duration) -> int:
    """Count the steps from `first` to `last` that complete an `interval`."""
    every = max(1.0, in_steps(clock, interval))
    return int(last / every + 1e-9) - int(max(0, first - 1) / every + 1e-9)
