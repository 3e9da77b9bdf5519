"""MixUp (arXiv 1710.09412)."""

import torch

from trainctl.algorithms.batches import probabilities, require_floats, require_soft_targets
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
        require_floats(state, "MixUp")
        self._classes = require_soft_targets(state, "MixUp")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        if not self.alpha:
            return batch
        inputs, targets = batch[0], probabilities(batch[1], self._classes)
        drawn = float(draws.shared.beta(self.alpha, self.alpha))
        share = min(drawn, 1 - drawn)
        partners = torch.from_numpy(draws.shared.permutation(len(inputs))).to(
            inputs.device, non_blocking=inputs.is_cuda
        )
        return inputs.lerp(inputs[partners], share), targets.lerp(targets[partners], share)
