"""The options of image data that is decoded as it is read, and its augmentation."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image

from trainctl.core.draws import Draws
from trainctl.core.errors import InputError
from trainctl.core.messages import log
from trainctl.core.schema import PositiveInt, Range
from trainctl.data.decode import UnreadableImage, cut, open_image
from trainctl.data.preprocess import Preprocessor
from trainctl.data.samples import Images, Samples
from trainctl.runtime.device import cores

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
    augment: PhotoAugment | bool | Transform | None = None
    skip_damaged: bool = False

    def describe_images(self, train: Samples) -> dict[str, Any]:
        size = self.image_size or _usual_side(train)
        return {
            "channels": self.channels,
            "size": [size, size] if isinstance(size, int) else list(size),
            "crop_ratio": 1.0,
            "interpolation": "bilinear",
            **(_IMAGENET if self.channels == 3 else _GREY),
        }

    def augmentation(self) -> PhotoAugment | Transform:
        if isinstance(self.augment, PhotoAugment) or callable(self.augment):
            return self.augment
        return PhotoAugment(crop=bool(self.augment), flip=bool(self.augment))


def augmented_pixels(source: str | bytes, preprocessor: Preprocessor, augment: PhotoAugment | Transform) -> np.ndarray:
    """The part of the augmentation that needs the whole image, and so runs in a worker."""
    settings = preprocessor.settings
    height, width = settings["size"]
    if not isinstance(augment, PhotoAugment):
        image = open_image(source, settings["channels"], 2 * max(height, width))
        result = _as_image(augment(torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)))
        if result.size != (width, height):
            return preprocessor.pixels(result)
        return np.atleast_3d(np.array(open_image(result, settings["channels"])))
    if not augment.crop:
        return preprocessor.pixels(source)
    image = open_image(source, settings["channels"], math.ceil(max(height, width) / math.sqrt(augment.min_area)))
    return cut(
        image, random_box(image.size, width / height, augment.min_area), (height, width), settings["interpolation"]
    )


def random_box(size: tuple[int, int], aspect: float, min_area: float) -> tuple[float, float, float, float]:
    """A random share of the largest box that fits, at a random place, and stretched a little from `aspect`."""
    share, stretch, across, down = np.random.random(4).tolist()
    aspect *= _STRETCH ** (2 * stretch - 1)
    scale = math.sqrt(min_area + (1 - min_area) * share)
    width, height = min(size[0], size[1] * aspect) * scale, min(size[1], size[0] / aspect) * scale
    left, top = across * (size[0] - width), down * (size[1] - height)
    return left, top, min(size[0], left + width), min(size[1], top + height)


def flip_some(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    coins = (draws.uniform(1, 1, 1) < 0.5).to(images.device, non_blocking=images.is_cuda)
    return torch.where(coins, images.flip(3), images)


def damaged(samples: Samples, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[int, str]]:
    """Decode every image, and give the index and a line of text for each that fails."""
    images = samples.images
    assert images is not None
    if len(indices) > 5000:
        log.info(f"Decoding the {len(indices):,} images of {samples.source} to find damaged ones.")
    with ThreadPoolExecutor(min(8, cores())) as pool:  # Pillow releases the interpreter's lock
        for start in range(0, len(indices), 256):
            chunk = [int(index) for index in indices[start : start + 256]]
            for index, reason in zip(chunk, pool.map(_fault, [images] * len(chunk), chunk), strict=True):
                if reason:
                    name = f" ({samples.names[index]})" if samples.lines and samples.names[index] else ""
                    yield index, f"{samples.place(index)}{name}: {reason}"


def _fault(images: Images, index: int) -> str | None:
    try:
        open_image(images[index], at_least=1)
    except UnreadableImage as error:
        return error.reason
    return None


def _usual_side(train: Samples) -> int:
    """Small images keep their size."""
    assert train.images is not None
    sides = []
    for index in train.probes():
        with suppress(UnreadableImage):
            sides.append(min(open_image(train.images[index], at_least=_LARGEST_DEFAULT).size))
    return min(_LARGEST_DEFAULT, statistics.median_low(sides or [_LARGEST_DEFAULT]))


def _as_image(result: Any) -> Image.Image:
    if isinstance(result, Image.Image):
        return result
    if not isinstance(result, torch.Tensor) or result.ndim != 3:
        raise InputError("'data.augment' must return an image of shape (channels, height, width).")
    if result.is_floating_point():
        if result.min() < -0.5 or result.max() > 1.5:
            raise InputError("'data.augment' must return uint8, or floats from 0 to 1. Normalisation comes after it.")
        result = (result * 255).round().clamp(0, 255).byte()
    return Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())
