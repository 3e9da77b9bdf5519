"""Progressive resizing, after fast.ai."""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F

from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.batches import images_in, map_pixels, require_images, try_batch
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction, PositiveInt, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class ProgressiveResizing(Algorithm):
    """Progressive resizing: training starts on small images, grows them linearly, and ends at full size.

    This makes the early steps cheaper. The size grows linearly, so the model must take images of any size. A
    segmentation mask is resized with its image. The method is fast.ai's.

    Args:
        initial_scale: The first size, as a fraction of the image's side.
        delay_fraction: The fraction of the run spent at that size.
        finetune_fraction: The fraction of the run spent at full size, at the end.
        size_increment: Widths are multiples of this.
        mode: `resize` takes the nearest pixel. `crop` takes one random window per step.
        fixed_targets: Declares that nothing else in a batch depends on where the pixels are.
    """

    rank = 300

    def __init__(
        self,
        initial_scale: Annotated[float, Range(0, 1, above=True)] = 0.5,
        delay_fraction: Fraction = 0.5,
        finetune_fraction: Fraction = 0.2,
        size_increment: PositiveInt = 4,
        mode: Literal["resize", "crop"] = "resize",
        fixed_targets: bool = False,
    ) -> None:
        if delay_fraction + finetune_fraction > 1 + 1e-9:
            raise InputError("progressive_resizing: 'delay_fraction' and 'finetune_fraction' add up to more than 1.")
        self.initial_scale = initial_scale
        self.size_increment = size_increment
        self.mode = mode
        self.delay_fraction = delay_fraction
        self.finetune_fraction = finetune_fraction
        self.fixed_targets = fixed_targets

    def scale(self, progress: float) -> float:
        """Return the scale of the images' sides at that fraction of the run."""
        growth = 1 - self.finetune_fraction - self.delay_fraction
        if growth > 1e-9:
            grown = (progress - self.delay_fraction) / growth
        else:
            grown = 1.0 if progress >= self.delay_fraction else 0.0
        return self.initial_scale + (1 - self.initial_scale) * min(1.0, max(0.0, grown))

    def cost(self, progress: float) -> float:
        return self.scale(progress) ** 2

    def start(self, state: State) -> None:
        full_height, full_width = require_images(state, "progressive_resizing").shape[2:]
        require_movable(state, "progressive_resizing", self.fixed_targets)
        height, width = self._size(full_height, full_width, self.initial_scale)
        if width == full_width and self.initial_scale < 1:
            raise InputError(
                f"progressive_resizing would leave images of width {width} as they are. Lower "
                "'algorithm.progressive_resizing.initial_scale' or 'algorithm.progressive_resizing.size_increment'."
            )
        smaller = map_pixels(lambda pixels: _resize(pixels, height, width), state.example)
        try_batch(state, smaller, f"progressive_resizing needs a model that takes {height}x{width} images too")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        full_height, full_width = images_in(batch).shape[2:]
        height, width = self._size(full_height, full_width, self.scale(state.clock.progress))
        if width == full_width:
            return batch
        if self.mode == "resize":
            return map_pixels(lambda pixels: _resize(pixels, height, width), batch)
        top, left = draws.shared.integers(0, (full_height - height + 1, full_width - width + 1))
        return map_pixels(lambda pixels: pixels[..., top : top + height, left : left + width].contiguous(), batch)

    def _size(self, height: int, width: int, scale: float) -> tuple[int, int]:
        snapped = max(1, round(width * scale / self.size_increment)) * self.size_increment
        new_width = width if scale >= 1 else min(width, snapped)
        return max(1, height * new_width // width), new_width


def _resize(pixels: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Resize images or a mask by the nearest pixel.

    `interpolate` needs channels and floats, and a mask of class indices has neither.
    """
    planes = pixels.reshape(len(pixels), -1, *pixels.shape[-2:])
    resized = F.interpolate(planes if planes.is_floating_point() else planes.float(), (height, width), mode="nearest")
    return resized.to(pixels.dtype).reshape(*pixels.shape[:-2], height, width)
