"""Label smoothing (arXiv 1512.00567)."""

from trainctl.algorithms.augmentation.targets import require_soft_targets
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State


class LabelSmoothing(Algorithm):
    """Spreads part of each target's probability evenly over all classes, or over a label's yes and no.

    With K classes, a target `y` becomes `(1 - smoothing) * y + smoothing / K`. In a multi-label task K is 2 for each
    label. Paper: arXiv 1512.00567.

    Args:
        smoothing: The part that is spread.
    """

    rank = 700  # after mixing, so that both labels are smoothed

    def __init__(self, smoothing: Fraction = 0.1) -> None:
        self.smoothing = smoothing

    def start(self, state: State) -> None:
        require_soft_targets(state, "label_smoothing")
        self._smoothed(state, state.example)  # a task that smooths in its loss learns the amount before any step

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        return self._smoothed(state, batch)

    def _smoothed(self, state: State, batch: Batch) -> Batch:
        task = state.task
        return batch[0], task.smooth_targets(task.soft_targets(batch[1]), self.smoothing)
