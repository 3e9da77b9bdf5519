"""MixUp in some steps and CutMix in the others, as in the ImageNet recipes of torchvision and timm."""

import math

import torch

from trainctl.algorithms.augmentation.boxes import draw_span
from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.augmentation.targets import require_soft_targets
from trainctl.algorithms.batches import is_aligned, largest_batch, require_images, require_one_input
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction, Positive
from trainctl.core.state import Ranks, State
from trainctl.utils.errors import InputError

_NAME = "mixup_or_cutmix"
_UNEVEN = f"{_NAME} needs all images of a step to have one size. Use mixup or cutmix, which do not."


class MixUpOrCutMix(Algorithm):
    """An augmentation that gives each step either MixUp or CutMix, and never both.

    Each image is mixed with the one before it in the step's whole batch, as in torchvision. So the result is the same
    on any number of ranks, which have only one image each to pass on.

    Args:
        mixup_alpha: MixUp's weight is sampled from Beta(alpha, alpha). Larger values mix more.
        cutmix_alpha: The fraction of the area in CutMix's box is sampled from Beta(alpha, alpha).
        cutmix_probability: The share of the steps that get CutMix. 0 is MixUp alone, and 1 CutMix alone.
    """

    rank = 620

    def __init__(
        self, mixup_alpha: Positive = 0.2, cutmix_alpha: Positive = 1.0, cutmix_probability: Fraction = 0.5
    ) -> None:
        self.mixup_alpha = mixup_alpha
        self.cutmix_alpha = cutmix_alpha
        self.cutmix_probability = cutmix_probability

    def start(self, state: State) -> None:
        require_images(state, _NAME)
        require_one_input(state, _NAME)
        if not state.stacked_batches:
            raise InputError(_UNEVEN)
        if largest_batch(state) < 2:
            raise InputError(f"{_NAME} needs at least two samples in a step. Raise 'batch_size'.")
        require_soft_targets(state, _NAME)
        require_movable(state, _NAME)

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Return mixed images of shape (batch, channels, height, width) and their soft targets.

        CutMix does not blend targets for each pixel: the same box is pasted into them.
        """
        images = batch[0]
        targets = state.task.soft_targets(batch[1])
        partner_images = images.roll(1, 0)
        partner_targets = targets.roll(1, 0)
        if state.ranks.size > 1 and draws.stop - draws.start < draws.total:
            _pass_on_first_rows([partner_images, partner_targets], state.ranks, draws)

        rng = draws.shared
        if rng.random() >= self.cutmix_probability:
            share = 1 - float(rng.beta(self.mixup_alpha, self.mixup_alpha))
            return images.lerp(partner_images, share), targets.lerp(partner_targets, share)

        height, width = images.shape[2:]
        scale = math.sqrt(1 - rng.beta(self.cutmix_alpha, self.cutmix_alpha))
        rows = draw_span(rng, height, int(height * scale), uniform=False)
        columns = draw_span(rng, width, int(width * scale), uniform=False)

        def paste(pixels: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
            mixed = pixels.clone()
            mixed[..., rows, columns] = partners[..., rows, columns]
            return mixed

        if is_aligned(targets, images):
            return paste(images, partner_images), paste(targets, partner_targets)
        share = (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
        return paste(images, partner_images), targets.lerp(partner_targets, share)


def _pass_on_first_rows(tensors: list[torch.Tensor], ranks: Ranks, draws: Draws) -> None:
    """Replace each tensor's first row with that of the rank before, which extends a roll to the step's whole batch.

    Args:
        tensors: This rank's samples, rolled by one.
        ranks: The ranks, which must all call this.
        draws: This rank's place in the step. With fewer samples than ranks, the last ranks hold only stand-ins.
    """
    shapes, counts = zip(*ranks.gather((tensors[0].shape[1:], draws.stop - draws.start)), strict=True)
    if len(set(shapes)) > 1 or sum(counts) < draws.total:  # a padded batch comes one microbatch at a time
        raise InputError(_UNEVEN)
    previous = (ranks.rank - 1) % min(ranks.size, draws.total)
    for tensor in tensors:
        first_rows = tensor.new_zeros(ranks.size, *tensor.shape[1:])
        first_rows[ranks.rank] = tensor[0]
        tensor[0] = ranks.sum(first_rows)[previous]
