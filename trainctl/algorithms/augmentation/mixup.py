"""MixUp (arXiv 1710.09412)."""

from trainctl.algorithms.augmentation.targets import require_soft_targets
from trainctl.algorithms.batches import require_min_batch, require_one_input, to_device_of
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import NonNegative
from trainctl.core.state import State


class MixUp(Algorithm):
    """An augmentation that blends each sample and its label with another of the batch.

    Use it when a model overfits in a long run. It takes any floating-point input. One `l` is sampled per step, and the
    other sample's share is `min(l, 1 - l)`. Paper: arXiv 1710.09412.

    Args:
        alpha: Each batch's mixing weight is sampled from Beta(alpha, alpha). Larger values mix more, and 0 is off.
    """

    rank = 600

    def __init__(self, alpha: NonNegative = 0.2) -> None:
        self.alpha = alpha

    def start(self, state: State) -> None:
        require_one_input(state, "mixup")
        require_min_batch(state, "mixup")
        require_soft_targets(state, "mixup")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Return blended inputs of shape (batch, ...) and their soft targets."""
        if not self.alpha:
            return batch
        inputs = batch[0]
        targets = state.task.soft_targets(batch[1])
        sampled = float(draws.shared.beta(self.alpha, self.alpha))
        weight = min(sampled, 1 - sampled)
        partners = to_device_of(inputs, draws.shared.permutation(len(inputs)))
        return inputs.lerp(inputs[partners], weight), targets.lerp(targets[partners], weight)
