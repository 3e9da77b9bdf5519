"""Suggesting a learning rate from the losses of a range test (arXiv 1506.01186)."""

import math
from dataclasses import dataclass, field

import numpy as np

_WINDOW_DECADES = 0.6  # decades of the rate that one smoothed loss spans
_RECENT = 5  # losses that stand for the start of the test, and for its latest state


@dataclass
class RangeTest:
    """The training loss index each of a series of rates that grow by a constant factor."""

    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    diverged: bool = False

    def add(self, rate: float, loss: float) -> None:
        """Record the loss at `rate`, and update `diverged`."""
        if math.isfinite(loss):
            self.rates.append(rate)
            self.losses.append(loss)
        # Medians, so that one bad batch neither ends the test nor sets its threshold.
        first = np.median(self.losses[:_RECENT] or [0.0])
        latest = np.median(self.losses[-_RECENT:] or [0.0])
        self.diverged = not math.isfinite(loss) or bool(latest > first + 2 * abs(first))

    def smoothed(self) -> np.ndarray:
        """Return the losses' centred moving mean, which unlike a trailing one does not lag behind the rate."""
        radius = self._radius()
        losses = np.array(self.losses)
        return np.array([losses[max(0, index - radius) : index + radius + 1].mean() for index in range(len(losses))])

    def lowest(self) -> int:
        """Return the index of the lowest smoothed loss."""
        return int(self.smoothed().argmin())

    def suggestion(self) -> float | None:
        """Return the rate at which the smoothed loss fell fastest, or None if it never fell by more than its noise."""
        if len(self.losses) < 2 * _RECENT:
            return None
        smooth = self.smoothed()
        lowest = self.lowest()
        radius = self._radius()
        before_divergence = self.losses[: max(lowest + 1, len(self.losses) // 2)]
        noise = np.median(np.abs(np.diff(before_divergence))) / math.sqrt(2 * radius + 1)
        fall = np.mean(self.losses[: max(_RECENT, 2 * radius + 1)]) - smooth[lowest]
        # Only the first loss is from before any update. Recovering from a jump above it is no progress.
        if fall <= 6 * noise or smooth[lowest] >= self.losses[0]:
            return None
        span = 2 * radius
        falls = [smooth[max(0, index - span)] - smooth[min(lowest, index + span)] for index in range(lowest + 1)]
        return float(f"{self.rates[int(np.argmax(falls))]:.2g}")

    def _radius(self) -> int:
        """Return how many losses on each side enter a smoothed one."""
        per_step = math.log10(self.rates[1] / self.rates[0]) if len(self.rates) > 1 else 1.0
        return max(1, round(_WINDOW_DECADES / 2 / per_step))
