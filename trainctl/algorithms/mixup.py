"""MixUp (arXiv 1710.09412)."""

from trainctl.algorithms.batches import beside, require_company, require_one_input
from trainctl.algorithms.targets import SoftTargets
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
        require_company(state, "mixup")
        self._soft = SoftTargets(state, "mixup")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        if not self.alpha:
            return batch
        inputs, targets = batch[0], self._soft(batch[1])
        drawn = float(draws.shared.beta(self.alpha, self.alpha))
        share = min(drawn, 1 - drawn)
        partners = beside(inputs, draws.shared.permutation(len(inputs)))
        return inputs.lerp(inputs[partners], share), targets.lerp(targets[partners], share)
