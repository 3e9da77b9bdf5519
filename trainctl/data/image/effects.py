"""Random changes to one training image after its crop, by torchvision's and timm's own transforms.

They draw from the global generators, which the loader seeds for each sample.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainctl.core.schema import Fraction, NonNegative
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

_TRIVIAL_AUGMENT = "trivial_augment"
# timm passes over a part that it cannot read, so a misspelt magnitude would become its default of 10.
_RAND_AUGMENT = re.compile(r"rand(-((m|n|mmax)\d+|(mstd|p)\d+(\.\d+)?|inc[01]))*")
_MAX_HUE = 0.5


@dataclass(frozen=True, kw_only=True)
class EffectOptions:
    """The keys under `data.augment` that all images with one label have. They are applied in this order.

    Args:
        policy: `trivial_augment` for torchvision's TrivialAugmentWide, or timm's RandAugment by its own notation, such
            as `rand-m6-mstd0.5-inc1`.
        color_jitter: How far brightness, contrast and saturation may vary, as in torchvision's `ColorJitter`: one
            number for all three, or one for each and a fourth for the hue.
        erase: The probability that torchvision's `RandomErasing` fills a box with the mean colour.
    """

    policy: str | None = None
    color_jitter: NonNegative | tuple[NonNegative, NonNegative, NonNegative, NonNegative] | None = None
    erase: Fraction | None = None

    def __post_init__(self) -> None:
        if self.policy not in (None, _TRIVIAL_AUGMENT) and not _RAND_AUGMENT.fullmatch(str(self.policy)):
            raise InputError(
                f"'data.augment.policy' must be {_TRIVIAL_AUGMENT}, or timm's RandAugment as in "
                f"rand-m9-n2-mstd0.5-inc1, not '{self.policy}'."
            )
        if isinstance(self.color_jitter, Sequence) and self.color_jitter[3] > _MAX_HUE:
            raise InputError(f"'data.augment.color_jitter': the fourth number, for the hue, is at most {_MAX_HUE}.")

    @property
    def has_effects(self) -> bool:
        return bool(self.policy or self.color_jitter or self.erase)


class Effects:
    """A function that applies `EffectOptions` to uint8 pixels of shape (height, width, channels).

    Args:
        options: What to apply.
        mean: The mean colour, from 0 to 1 for each channel. It fills erased boxes, and the corners that timm's
            RandAugment leaves empty.
        interpolation: The filter of rotations and shears. Pillow has no `lanczos` for them, so that takes `bicubic`.
    """

    def __init__(self, options: EffectOptions, mean: Sequence[float], interpolation: str = "bilinear") -> None:
        from torchvision import transforms  # takes over a second, and most jobs do without

        fill = tuple(round(255 * value) for value in mean)
        interpolation = "bicubic" if interpolation == "lanczos" else interpolation
        self._on_image: list[Callable[[Image.Image], Any]] = []
        if options.policy == _TRIVIAL_AUGMENT:
            mode = transforms.InterpolationMode(interpolation)
            self._on_image.append(transforms.TrivialAugmentWide(interpolation=mode))
        elif options.policy:
            settings = {"img_mean": fill, "interpolation": Image.Resampling[interpolation.upper()]}
            self._on_image.append(require("timm.data", "finetune").rand_augment_transform(options.policy, settings))
        if jitter := options.color_jitter:
            amounts = jitter if isinstance(jitter, Sequence) else (jitter, jitter, jitter)
            self._on_image.append(transforms.ColorJitter(*amounts))
        self._erase = transforms.RandomErasing(options.erase, value=fill, inplace=True) if options.erase else None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        for transform in self._on_image:
            image = transform(image)
        pixels = np.atleast_3d(np.array(image))
        if self._erase:
            self._erase(torch.from_numpy(pixels).permute(2, 0, 1))
        return pixels

    def channels_first(self, image: torch.Tensor) -> torch.Tensor:
        """Apply the effects to a uint8 tensor of shape (channels, height, width)."""
        return torch.from_numpy(self(image.permute(1, 2, 0).numpy())).permute(2, 0, 1)
