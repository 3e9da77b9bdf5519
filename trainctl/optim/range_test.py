"""Reading a learning rate off the losses of a range test (arXiv 1506.01186)."""

import math
from dataclasses import dataclass, field

import numpy as np

_WINDOW = 0.6  # decades of the rate that one smoothed loss spans
_RECENT = 5


@dataclass
class RangeTest:
    """The training loss at each of a series of rates that grow by a constant factor."""

    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    diverged: bool = False

    def add(self, rate: float, loss: float) -> None:
        if math.isfinite(loss):
            self.rates.append(rate)
            self.losses.append(loss)
        # Medians, so that one bad batch neither ends the test nor sets its bar.
        start, now = (np.median(part or [0.0]) for part in (self.losses[:_RECENT], self.losses[-_RECENT:]))
        self.diverged = not math.isfinite(loss) or bool(now > start + 2 * abs(start))

    def smoothed(self) -> np.ndarray:
        """A centred mean, which unlike a running one does not lag behind the rate."""
        reach, losses = self._reach(), np.array(self.losses)
        return np.array([losses[max(0, at - reach) : at + reach + 1].mean() for at in range(len(losses))])

    def lowest(self) -> int:
        return int(self.smoothed().argmin())

    def suggestion(self) -> float | None:
        """None if the loss never fell by more than its noise."""
        if len(self.losses) < 2 * _RECENT:
            return None
        smooth, lowest, reach = self.smoothed(), self.lowest(), self._reach()
        calm = self.losses[: max(lowest + 1, len(self.losses) // 2)]
        noise = np.median(np.abs(np.diff(calm))) / math.sqrt(2 * reach + 1)
        fall = np.mean(self.losses[: max(_RECENT, 2 * reach + 1)]) - smooth[lowest]
        # Only the first loss is from before any update. Recovering from a jump above it is no progress.
        if fall <= 6 * noise or smooth[lowest] >= self.losses[0]:
            return None
        falls = [smooth[max(0, at - 2 * reach)] - smooth[min(lowest, at + 2 * reach)] for at in range(lowest + 1)]
        return float(f"{self.rates[int(np.argmax(falls))]:.2g}")

    def _reach(self) -> int:
        per_step = math.log10(self.rates[1] / self.rates[0]) if len(self.rates) > 1 else 1.0
        return max(1, round(_WINDOW / 2 / per_step))
