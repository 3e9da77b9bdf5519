"""AugMix (arXiv 1912.02781), with the operations and strengths of `RandAugment`."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch

from trainctl.algorithms.augmentation.randaugment import RandAugment
from trainctl.algorithms.batches import images_in, to_device_of, with_images
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.schema import Positive, PositiveInt, Range
from trainctl.core.state import State

_MAX_RANDOM_DEPTH = 3


class AugMix(RandAugment):
    """AugMix: each image is blended with a random mixture of a few copies, each changed by a chain of operations.

    This is the paper's augmentation. Its consistency loss between several mixtures of an image is not added.
    Paper: Hendrycks et al., ICLR 2020.

    Args:
        severity: From 0 to 10. Each strength is sampled uniformly up to this.
        depth: Operations in a chain. With -1, each chain has 1, 2 or 3.
        width: Chains per image.
        alpha: The chains' weights are drawn from Dirichlet(alpha), and the mixture's from Beta(alpha, alpha).
        augmentation_set: `safe` is the paper's: autocontrast, equalize, posterize, solarize and the warps. `original`
            and `all` add colour, contrast, brightness and sharpness, as in `RandAugment`.
        mean: The mean of the normalisation to undo and redo. None takes it from the data.
        std: Its standard deviation. Give both or neither.
        fixed_targets: Declares that nothing else in a batch depends on where the pixels are.
    """

    name = "augmix"
    rank = 220

    def __init__(
        self,
        severity: Annotated[float, Range(0, 10)] = 3,
        depth: Literal[-1] | PositiveInt = -1,
        width: PositiveInt = 3,
        alpha: Positive = 1.0,
        augmentation_set: Literal["all", "original", "safe"] = "all",
        mean: float | Sequence[float] | None = None,
        std: Positive | Sequence[Positive] | None = None,
        fixed_targets: bool = False,
    ) -> None:
        super().__init__(severity, depth, augmentation_set, mean, std, fixed_targets)
        self.width = width
        self.alpha = alpha

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images = images_in(batch)
        own = slice(draws.start, draws.stop)
        chain_weights = draws.shared.dirichlet([self.alpha] * self.width, draws.total)[own]
        mixture_weights = draws.shared.beta(self.alpha, self.alpha, (draws.total, 1))[own]
        weights = to_device_of(images, torch.from_numpy(mixture_weights * chain_weights).float())

        original = images.float() * self._scale + self._offset
        pixels = original.round().clamp_(0, 255)
        mixed = original.clone()
        for weight in weights.unbind(1):  # the image keeps what weight the chains leave
            mixed += weight.view(-1, 1, 1, 1) * (self._chain(pixels, draws) - original)
        return with_images(batch, ((mixed - self._offset) / self._scale).to(images.dtype))

    def _chain(self, pixels: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Return a copy of the images, each after a chain of operations of its own."""
        if self.depth > 0:
            depths = torch.full((len(pixels),), self.depth)
        else:
            depths = 1 + (draws.uniform() * _MAX_RANDOM_DEPTH).long()
        pixels = pixels.clone()
        for done in range(self.depth if self.depth > 0 else _MAX_RANDOM_DEPTH):
            uniforms = draws.uniform(3)
            going_on = (depths > done).nonzero()[:, 0]
            if len(going_on):
                rows = to_device_of(pixels, going_on)
                pixels.index_copy_(0, rows, self.augment(pixels[rows], uniforms[going_on]))
        return pixels
