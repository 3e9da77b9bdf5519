"""The options of image data that is decoded as it is read, and its augmentation."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image

from trainctl.core.data import KeyRoles
from trainctl.core.draws import Draws
from trainctl.core.schema import Positive, PositiveInt, Range
from trainctl.data.image.decode import (
    HEIC_SUFFIXES,
    Interpolation,
    PixelRanges,
    UnreadableImage,
    open_image,
    require_heic,
)
from trainctl.data.image.effects import EffectOptions
from trainctl.data.image.pixel_range import find_pixel_ranges
from trainctl.data.labelled.samples import Samples
from trainctl.utils.errors import InputError

_MAX_DEFAULT_SIDE = 224
IMAGENET_STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_GREY_STATISTICS = {"mean": [0.449], "std": [0.226]}
_MAX_STRETCH = 4 / 3  # of a random crop's aspect ratio


@dataclass(frozen=True)
class PhotoAugment(EffectOptions):
    """The built-in augmentation of images that are decoded as they are read.

    It also takes the keys of `EffectOptions`, which act between the crop and the flip.

    Args:
        crop: Take a random resized crop. With `inception` it is torchvision's `RandomResizedCrop`, whose `min_area`
            counts from the whole image and not from the largest box that fits.
        flip: Mirror half of the images from left to right.
        min_area: The smallest fraction of the image that a crop keeps.
    """

    crop: bool | Literal["inception"] = False
    flip: bool = False
    min_area: Annotated[float, Range(0, 1, above=True)] = 0.35


Transform = Callable[[torch.Tensor], Any]


@dataclass(kw_only=True, eq=False)
class ImageOptions:
    """The config keys of a data module with image files.

    Args:
        image_size: The side, or the height and width, of the model's input. None is the pretrained model's, or else
            the training images' usual short side, up to 224.
        train_image_size: Another size for the images that are trained on. None is `image_size`.
        crop_ratio: Without a random crop, an image is scaled to `image_size` over this, and its centre is taken.
            None is the pretrained model's, or else 1.
        interpolation: The filter that scales images. None is the pretrained model's, or else bilinear.
        channels: 3 for colour, or 1 for grey.
        mean: The mean to subtract from pixels that run from 0 to 1: one number, or one for each channel.
            None is the pretrained model's, or else ImageNet's.
        std: The standard deviation to divide by, in the same form.
        pixel_range: The values of black and white in images of more than 8 bits. None finds them in the training
            images.
        augment: A `PhotoAugment`, true for its crop and flip, or a function of one uint8 image of shape
            (channels, height, width).
        skip_damaged: Decode every image at the start, and leave out those that fail.
        cache: Keep the decoded images on disk. It changes the speed, never the result.
    """

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    train_image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    crop_ratio: Annotated[float, Range(0, 1, above=True)] | None = None
    interpolation: Interpolation | None = None
    channels: Literal[1, 3] = 3
    mean: float | list[float] | None = None
    std: Positive | list[Positive] | None = None
    pixel_range: tuple[float, float] | None = None
    augment: PhotoAugment | bool | Transform | None = None
    skip_damaged: bool = False
    cache: bool = False
    key_roles = KeyRoles(fixed=("crop_ratio", "interpolation"), training_only=("train_image_size",))

    def describe_images(self, train: Samples) -> dict[str, Any]:
        """Return the image entries of `preprocessing`, before a pretrained model changes any."""
        if any(name.lower().endswith(HEIC_SUFFIXES) for name in train.names):
            require_heic()
        size = self.image_size or _default_side(train)
        return {
            "channels": self.channels,
            "size": _height_and_width(size),
            "crop_ratio": 1.0,
            "interpolation": "bilinear",
            **(IMAGENET_STATISTICS if self.channels == 3 else _GREY_STATISTICS),
            **self.given_preprocessing(),
        }

    def given_preprocessing(self) -> dict[str, Any]:
        """Return the entries of `preprocessing` that the user has set, which a pretrained model cannot change."""
        train_size = self.train_image_size and _height_and_width(self.train_image_size)
        given = {"train_size": train_size, "crop_ratio": self.crop_ratio, "interpolation": self.interpolation}
        return {key: value for key, value in given.items() if value} | self.given_statistics()

    def given_statistics(self) -> dict[str, list[float]]:
        """Return `mean` and `std` for each channel, where the user has set them."""
        per_channel = {}
        for key, setting in (("mean", self.mean), ("std", self.std)):
            if setting is None:
                continue
            values = list(setting) if isinstance(setting, list | tuple) else [setting]
            if len(values) not in (1, self.channels) or not all(0 <= value <= 1 for value in values):
                raise InputError(
                    f"'data.{key}' needs one number from 0 to 1, or one for each of {self.channels} channels."
                )
            per_channel[key] = [float(value) for value in values] * (self.channels // len(values))
        return per_channel

    def pixel_ranges(self, train: Samples, as_format_1: bool) -> PixelRanges:
        """Return black and white for images of more than 8 bits: `pixel_range`, or else those found in `train`."""
        if self.pixel_range is None:
            return find_pixel_ranges(train, as_format_1)
        if self.pixel_range[0] >= self.pixel_range[1]:
            raise InputError("'data.pixel_range' is the value of black and then the larger one of white.")
        return {"integer": list(self.pixel_range), "float": list(self.pixel_range)}

    def augmentation(self) -> PhotoAugment | Transform:
        """Return `augment` as a `PhotoAugment`, unless it is the user's own transform."""
        if isinstance(self.augment, PhotoAugment) or callable(self.augment):
            return self.augment
        return PhotoAugment(crop=bool(self.augment), flip=bool(self.augment))


def random_box(size: tuple[int, int], aspect: float, min_area: float) -> tuple[float, float, float, float]:
    """Sample the box of a random resized crop, from NumPy's global RNG.

    Args:
        size: The image's width and height.
        aspect: The output's width over its height. The box's ratio is stretched a little from it.
        min_area: The box's smallest area, as a fraction of the largest box that fits.

    Returns:
        The left, top, right and bottom edges, in pixels.
    """
    image_width, image_height = size
    area, stretch, across, down = np.random.random(4).tolist()
    aspect *= _MAX_STRETCH ** (2 * stretch - 1)
    scale = math.sqrt(min_area + (1 - min_area) * area)
    width = min(image_width, image_height * aspect) * scale
    height = min(image_height, image_width / aspect) * scale
    left = across * (image_width - width)
    top = down * (image_height - height)
    return left, top, min(image_width, left + width), min(image_height, top + height)


def inception_box(image: Image.Image, aspect: float, min_area: float) -> tuple[int, int, int, int]:
    """Sample the box of torchvision's `RandomResizedCrop`, from torch's global RNG. See `random_box`."""
    from torchvision.transforms import RandomResizedCrop  # takes over a second, and most jobs do without

    ratios = [aspect / _MAX_STRETCH, aspect * _MAX_STRETCH]
    top, left, height, width = RandomResizedCrop.get_params(image, [min_area, 1.0], ratios)
    return left, top, left + width, top + height


def random_flip(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Return a copy of `images`, of shape (batch, channels, height, width), each mirrored with probability 0.5."""
    chosen = (draws.uniform() < 0.5).nonzero()[:, 0].to(images.device, non_blocking=images.is_cuda)
    images = images.clone(memory_format=torch.contiguous_format)  # in which rows are mirrored fastest
    return images.index_copy_(0, chosen, images.index_select(0, chosen).flip(3))


def _height_and_width(size: int | tuple[int, int]) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _default_side(train: Samples) -> int:
    """Return the median short side of a few images, up to a limit, so that small images keep their size."""
    assert train.files is not None
    sides = []
    for index in train.probes():
        with suppress(UnreadableImage):
            sides.append(min(open_image(train.files[index], at_least=_MAX_DEFAULT_SIDE).size))
    return min(_MAX_DEFAULT_SIDE, statistics.median_low(sides or [_MAX_DEFAULT_SIDE]))
