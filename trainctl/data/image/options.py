"""The options of image data that is decoded as it is read, and its augmentation."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch

from trainctl.core.draws import Draws
from trainctl.core.schema import Positive, PositiveInt, Range
from trainctl.data.image.decode import HEIC_SUFFIXES, PixelRanges, UnreadableImage, open_image, require_heic
from trainctl.data.image.pixel_range import find_pixel_ranges
from trainctl.data.labelled.samples import Samples
from trainctl.utils.errors import InputError

_LARGEST_DEFAULT = 224
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_GREY = {"mean": [0.449], "std": [0.226]}
_STRETCH = 4 / 3


@dataclass(frozen=True)
class PhotoAugment:
    crop: bool = False
    flip: bool = False
    min_area: Annotated[float, Range(0, 1, above=True)] = 0.35
    """The least share of the image that a crop keeps."""


Transform = Callable[[torch.Tensor], Any]


@dataclass(kw_only=True, eq=False)
class ImageOptions:
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    channels: Literal[1, 3] = 3
    mean: float | list[float] | None = None
    """For pixels from 0 to 1: one number, or one for each channel. None is the pretrained model's, or ImageNet's."""
    std: Positive | list[Positive] | None = None
    pixel_range: tuple[float, float] | None = None
    """The values of black and of white in images of more than 8 bits. None finds them in the training images."""
    augment: PhotoAugment | bool | Transform | None = None
    skip_damaged: bool = False
    cache: bool = False
    """Keep the decoded images on disk. It changes the speed, never the result."""

    def describe_images(self, train: Samples) -> dict[str, Any]:
        if any(name.lower().endswith(HEIC_SUFFIXES) for name in train.names):
            require_heic()
        size = self.image_size or _usual_side(train)
        return {
            "channels": self.channels,
            "size": [size, size] if isinstance(size, int) else list(size),
            "crop_ratio": 1.0,
            "interpolation": "bilinear",
            **(_IMAGENET if self.channels == 3 else _GREY),
            **self.given_statistics(),
        }

    def given_statistics(self) -> dict[str, list[float]]:
        """`mean` and `std` for each channel, where the user has set them."""
        found = {}
        for key, given in (("mean", self.mean), ("std", self.std)):
            if given is None:
                continue
            values = list(given) if isinstance(given, list | tuple) else [given]
            if len(values) not in (1, self.channels) or not all(0 <= value <= 1 for value in values):
                raise InputError(
                    f"'data.{key}' needs one number from 0 to 1, or one for each of {self.channels} channels."
                )
            found[key] = [float(value) for value in values] * (self.channels // len(values))
        return found

    def pixel_ranges(self, train: Samples, as_format_1: bool) -> PixelRanges:
        if self.pixel_range is None:
            return find_pixel_ranges(train, as_format_1)
        if self.pixel_range[0] >= self.pixel_range[1]:
            raise InputError("'data.pixel_range' is the value of black and then the larger one of white.")
        return {"integer": list(self.pixel_range), "float": list(self.pixel_range)}

    def augmentation(self) -> PhotoAugment | Transform:
        if isinstance(self.augment, PhotoAugment) or callable(self.augment):
            return self.augment
        return PhotoAugment(crop=bool(self.augment), flip=bool(self.augment))


def random_box(size: tuple[int, int], aspect: float, min_area: float) -> tuple[float, float, float, float]:
    """A random share of the largest box that fits, at a random place, and stretched a little from `aspect`."""
    share, stretch, across, down = np.random.random(4).tolist()
    aspect *= _STRETCH ** (2 * stretch - 1)
    scale = math.sqrt(min_area + (1 - min_area) * share)
    width, height = min(size[0], size[1] * aspect) * scale, min(size[1], size[0] / aspect) * scale
    left, top = across * (size[0] - width), down * (size[1] - height)
    return left, top, min(size[0], left + width), min(size[1], top + height)


def flip_some(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    chosen = (draws.uniform() < 0.5).nonzero()[:, 0].to(images.device, non_blocking=images.is_cuda)
    images = images.clone(memory_format=torch.contiguous_format)  # in which rows are mirrored fastest
    return images.index_copy_(0, chosen, images.index_select(0, chosen).flip(3))


def _usual_side(train: Samples) -> int:
    """Small images keep their size."""
    assert train.images is not None
    sides = []
    for index in train.probes():
        with suppress(UnreadableImage):
            sides.append(min(open_image(train.images[index], at_least=_LARGEST_DEFAULT).size))
    return min(_LARGEST_DEFAULT, statistics.median_low(sides or [_LARGEST_DEFAULT]))
