"""Progressive resizing, after fast.ai."""

from typing import Annotated, Literal

import torch.nn.functional as F

from trainctl.algorithms.batches import require_images
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.errors import InputError
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction, PositiveInt, Range
from trainctl.core.state import State


class ProgressiveResizing(Algorithm):
    """Trains on small images for `delay_fraction` of the run, grows them, and ends at full size."""

    rank = 300

    def __init__(
        self,
        initial_scale: Annotated[float, Range(0, 1, above=True)] = 0.5,
        delay_fraction: Fraction = 0.5,
        finetune_fraction: Fraction = 0.2,
        size_increment: PositiveInt = 4,
        mode: Literal["resize", "crop"] = "resize",
    ) -> None:
        if delay_fraction + finetune_fraction > 1 + 1e-9:
            raise InputError("Progressive resizing: 'delay_fraction' and 'finetune_fraction' add up to more than 1.")
        self.initial_scale, self.size_increment, self.mode = initial_scale, size_increment, mode
        self.delay_fraction, self.finetune_fraction = delay_fraction, finetune_fraction

    def scale(self, progress: float) -> float:
        growth = 1 - self.finetune_fraction - self.delay_fraction
        grown = (progress - self.delay_fraction) / growth if growth > 1e-9 else float(progress >= self.delay_fraction)
        return self.initial_scale + (1 - self.initial_scale) * min(1.0, max(0.0, grown))

    def cost(self, progress: float) -> float:
        return self.scale(progress) ** 2

    def start(self, state: State) -> None:
        images = require_images(state, "Progressive resizing")
        height, width = self._size(images.shape[2], images.shape[3], self.initial_scale)
        try:
            state.try_forward((images[..., :height, :width], state.example[1]))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"Progressive resizing needs a model that takes {height}x{width} images too: {error}"
            ) from None

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images, targets = batch
        full_height, full_width = images.shape[2:]
        height, width = self._size(full_height, full_width, self.scale(state.clock.progress))
        if width == full_width:
            return batch
        if self.mode == "resize":
            return F.interpolate(images, (height, width), mode="nearest"), targets
        top, left = draws.shared.integers(0, (full_height - height + 1, full_width - width + 1))
        return images[..., top : top + height, left : left + width], targets

    def _size(self, height: int, width: int, scale: float) -> tuple[int, int]:
        snapped = max(1, round(width * scale / self.size_increment)) * self.size_increment
        new_width = width if scale >= 1 else min(width, snapped)
        return max(1, height * new_width // width), new_width
