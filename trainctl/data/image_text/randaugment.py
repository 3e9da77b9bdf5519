"""RandAugment as ViLT's fine-tuning uses it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from trainctl.core.schema import Count, Range

_MAX_MAGNITUDE = 30

Operation = Callable[[Image.Image, float], Image.Image]
"""Changes an image at a strength from 0 to 1."""


@dataclass(frozen=True)
class ViltRandAugment:
    """A transform for `data.augment` that applies operations drawn with replacement, all at one strength.

    It runs before the image is resized. It has no inversion and no cutout, which could falsify the image's text.

    Args:
        operations: How many to apply to each image.
        magnitude: Their strength, from 0 to 30.
    """

    operations: Count = 2
    magnitude: Annotated[float, Range(0, _MAX_MAGNITUDE)] = 9

    def __call__(self, pixels: torch.Tensor) -> Image.Image:
        """Augment a uint8 image of shape (channels, height, width), drawing from NumPy's global generator."""
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        choices = list(OPERATIONS.values())
        for index in np.random.randint(len(choices), size=self.operations):
            image = choices[index](image, self.magnitude / _MAX_MAGNITUDE)
        return image


def _signed(value: float) -> float:
    return value if np.random.random() < 0.5 else -value


def _enhancing(enhancer: Callable[[Image.Image], "ImageEnhance._Enhance"]) -> Operation:
    return lambda image, strength: enhancer(image).enhance(0.1 + 1.8 * strength)


def _affine(coefficient: int, largest: float) -> Operation:
    """Return the operation that sets one of the six coefficients of an affine map."""

    def transform(image: Image.Image, strength: float) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[coefficient] = _signed(largest * strength)
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    return transform


def _solarize_add(image: Image.Image, strength: float) -> Image.Image:
    brightened = image.point(lambda value: min(255, int(value + 110 * strength)))
    return ImageOps.solarize(brightened, 128)


OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalize": lambda image, strength: ImageOps.equalize(image),
    "rotate": lambda image, strength: image.rotate(_signed(30 * strength)),
    "posterize": lambda image, strength: ImageOps.posterize(image, max(1, int(4 * strength))),
    "solarize": lambda image, strength: ImageOps.solarize(image, round(256 * strength)),
    "solarize_add": _solarize_add,
    "color": _enhancing(ImageEnhance.Color),
    "contrast": _enhancing(ImageEnhance.Contrast),
    "brightness": _enhancing(ImageEnhance.Brightness),
    "sharpness": _enhancing(ImageEnhance.Sharpness),
    "shear_x": _affine(1, 0.3),
    "shear_y": _affine(3, 0.3),
    "translate_x": _affine(2, 100),
    "translate_y": _affine(5, 100),
}
