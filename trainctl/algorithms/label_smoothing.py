"""Label smoothing (arXiv 1512.00567)."""

from trainctl.algorithms.batches import probabilities, require_soft_targets
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State


class LabelSmoothing(Algorithm):
    """Spreads `smoothing` of each target's probability evenly over all classes."""

    rank = 700  # after mixing, so that both labels are smoothed

    def __init__(self, smoothing: Fraction = 0.1) -> None:
        self.smoothing = smoothing

    def start(self, state: State) -> None:
        self._classes = require_soft_targets(state, "Label smoothing")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        targets = probabilities(batch[1], self._classes)
        return batch[0], (1 - self.smoothing) * targets + self.smoothing * targets.mean(1, keepdim=True)
