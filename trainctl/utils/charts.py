"""Axes and ticks for the SVG line charts of the live page and the comparison page.

Each page writes its own markup. The live chart is laid out in percent, so that its labels keep their size on a phone.
The comparison's charts have a fixed view box and scale as a whole, with their dash patterns and markers.
"""

import math
from dataclasses import dataclass

_TOLERANCE = 1e-9  # in tick intervals, so that a rounding error does not add a tick


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`, with the values that get a label."""

    low: float
    high: float
    ticks: list[float]

    @classmethod
    def enclosing(cls, low: float, high: float, intervals: int = 5, min_step: float = 0.0) -> "Axis":
        """Return an axis that covers the range and has a tick at each end. The arguments are those of `round_ticks`."""
        ticks = round_ticks(low, high, intervals, min_step)
        return cls(ticks[0], ticks[-1], ticks)

    def from_low(self, value: float) -> float:
        """Return a value's distance from the low end, as a fraction of the axis."""
        return (value - self.low) / (self.high - self.low)

    def from_high(self, value: float) -> float:
        """Return a value's distance from the high end, as a fraction of the axis. SVG measures y from the top."""
        return (self.high - value) / (self.high - self.low)


def round_ticks(low: float, high: float, intervals: int = 5, min_step: float = 0.0) -> list[float]:
    """Return evenly spaced round numbers that enclose a range. An empty range is widened first.

    Args:
        low: The smallest value to enclose.
        high: The largest value to enclose.
        intervals: The range is at most this many steps long.
        min_step: The smallest distance between two ticks.
    """
    if high - low <= 1e-6 * abs(high) + 1e-300:
        low -= abs(low) * 0.1 or 0.5
        high += abs(high) * 0.1 or 0.5
    power = 10.0 ** math.floor(math.log10(high / intervals - low / intervals))  # `high - low` could overflow
    round_step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * intervals >= high - low)
    step = max(min_step, round_step)
    first = math.floor(low / step + _TOLERANCE)
    last = math.ceil(high / step - _TOLERANCE)
    return [index * step for index in range(first, last + 1)]
