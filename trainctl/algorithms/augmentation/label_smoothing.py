"""Label smoothing (arXiv 1512.00567)."""

from trainctl.algorithms.augmentation.targets import SoftTargets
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
        self._task = self._soft.task
        # Weights apply to the classes of a target. Smoothed first, every sample would take on a rare class's weight.
        self._in_the_loss = self._task.weighs_classes

    @property
    def differs_from_format_1(self) -> str | None:
        if self._in_the_loss:
            return "Smoothing gave every sample a share of each class's weight. It now counts by its own class."
        return None

    def before_step(self, state: State) -> None:
        if self._in_the_loss:
            self._task.label_smoothing = self.smoothing

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        targets = self._soft(batch[1])
        if self._in_the_loss:
            return batch[0], targets
        # The mean is 1/K, except for an ignored target, which stays all zeros.
        even = 0.5 if self._soft.multi_label else targets.mean(1, keepdim=True)
        return batch[0], (1 - self.smoothing) * targets + self.smoothing * even

    def after_step(self, state: State) -> None:
        self._task.label_smoothing = 0.0
