"""CutMix (arXiv 1905.04899)."""

import math

import torch

from trainctl.algorithms.augmentation.boxes import draw_span
from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.augmentation.targets import require_soft_targets
from trainctl.algorithms.batches import is_aligned, require_images, require_min_batch, require_one_input, to_device_of
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import NonNegative
from trainctl.core.state import State


class CutMix(Algorithm):
    """An augmentation that pastes a box from another image of the batch into each image, and mixes labels by area.

    The box has one position per step, and a segmentation mask gets the same box. With MixUp as well, every batch gets
    both. Paper: arXiv 1905.04899.

    Args:
        alpha: The box's fraction of the area is sampled from Beta(alpha, alpha). 0 is off.
        uniform_sampling: Whether to cover pixels at the edge as often as those in the middle.
    """

    rank = 610

    def __init__(self, alpha: NonNegative = 1.0, uniform_sampling: bool = False) -> None:
        self.alpha = alpha
        self.uniform_sampling = uniform_sampling

    def start(self, state: State) -> None:
        require_images(state, "cutmix")
        require_one_input(state, "cutmix")
        require_min_batch(state, "cutmix")
        require_soft_targets(state, "cutmix")
        require_movable(state, "cutmix")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Return mixed images of shape (batch, channels, height, width) and their soft targets.

        Per-pixel targets are not blended: the same box is pasted into them.
        """
        if not self.alpha:
            return batch
        images = batch[0]
        rng = draws.shared
        height, width = images.shape[2:]
        scale = math.sqrt(1 - rng.beta(self.alpha, self.alpha))
        rows = draw_span(rng, height, int(height * scale), self.uniform_sampling)
        columns = draw_span(rng, width, int(width * scale), self.uniform_sampling)
        partners = to_device_of(images, rng.permutation(len(images)))

        def paste(pixels: torch.Tensor) -> torch.Tensor:
            mixed = pixels.clone()
            mixed[..., rows, columns] = pixels[..., rows, columns][partners]
            return mixed

        if is_aligned(batch[1], images):
            return paste(images), paste(batch[1])
        targets = state.task.soft_targets(batch[1])
        area_fraction = (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
        return paste(images), targets.lerp(targets[partners], area_fraction)
