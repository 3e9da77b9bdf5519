"""MixUp (arXiv 1710.09412)."""

from trainctl.algorithms.augmentation.targets import require_soft_targets
from trainctl.algorithms.batches import require_min_batch, require_one_input, to_device_of
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import NonNegative
from trainctl.core.state import State


class MixUp(Algorithm):
    """Blends each sample and its label with another of the batch, by one share drawn from Beta(alpha, alpha)."""

    rank = 600

    def __init__(self, alpha: NonNegative = 0.2) -> None:
        self.alpha = alpha

    def start(self, state: State) -> None:
        require_one_input(state, "mixup")
        require_min_batch(state, "mixup")
        require_soft_targets(state, "mixup")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        if not self.alpha:
            return batch
        inputs, targets = batch[0], state.task.soft_targets(batch[1])
        drawn = float(draws.shared.beta(self.alpha, self.alpha))
        share = min(drawn, 1 - drawn)
        partners = to_device_of(inputs, draws.shared.permutation(len(inputs)))
        return inputs.lerp(inputs[partners], share), targets.lerp(targets[partners], share)
