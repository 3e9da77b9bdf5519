"""Label smoothing (arXiv 1512.00567)."""

from trainctl.algorithms.targets import SoftTargets
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State


class LabelSmoothing(Algorithm):
    """Spreads `smoothing` of each target's probability evenly over all classes, or over a label's yes and no."""

    rank = 700  # after mixing, so that both labels are smoothed

    def __init__(self, smoothing: Fraction = 0.1) -> None:
        self.smoothing = smoothing

    def start(self, state: State) -> None:
        self._soft = SoftTargets(state, "label_smoothing")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        targets = self._soft(batch[1])
        # The mean is 1/K, except for an ignored target, which stays all zeros.
        even = 0.5 if self._soft.multi_label else targets.mean(1, keepdim=True)
        return batch[0], (1 - self.smoothing) * targets + self.smoothing * even
