"""Images as an input field of labelled data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.image.decode import UnreadableImage
from trainctl.data.image.options import ImageOptions, PhotoAugment, random_flip
from trainctl.data.image.preprocessor import ImagePreprocessor, wanted_by
from trainctl.data.image.reader import ImageReader, damaged
from trainctl.data.labelled.inputs import SKIP_ADVICE, FieldReader, LabelledInput
from trainctl.data.labelled.samples import Samples
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class ImageInput(LabelledInput):
    """Decodes, caches and augments images, as a data module's `ImageOptions` say."""

    name = "image"
    noun = "image"

    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._augmentation = options.augmentation()
        self.skips_damaged = options.skip_damaged
        self.flips = isinstance(self._augmentation, PhotoAugment) and self._augmentation.flip

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        info.preprocessing |= self._options.describe_images(samples)
        if self._options.train_image_size and samples.fields != ("image",):
            raise InputError("'data.train_image_size' is for samples that are one image, without a text.")
        if self._options.crop_ratio and info.preprocessing.get("keep_aspect"):
            raise InputError("'data.crop_ratio' would do nothing, since data.keep_aspect keeps the whole image.")
        if resumed:  # what the model asked for at the start
            info.preprocessing = resumed.preprocessing | {"columns": info.preprocessing["columns"]}
        if "pixel_ranges" not in info.preprocessing:
            ranges = self._options.pixel_ranges(samples, as_format_1=resumed is not None)
            info.preprocessing["pixel_ranges"] = ranges
            if resumed and ranges:
                log.warning("An earlier trainctl scaled each deep image by itself. From here on all have one scale.")
        info.in_channels = self._options.channels

    def adapt(self, model: nn.Module, preprocessing: dict[str, Any], is_new: bool) -> dict[str, Any]:
        if not is_new:
            return {}
        wanted = wanted_by(model, self._options.channels, keep_size=bool(self._options.image_size))
        return wanted | self._options.given_preprocessing()

    def input_shape(self, preprocessing: dict[str, Any]) -> list[int]:
        return [preprocessing["channels"], *preprocessing["size"]]

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        images = getattr(preprocessor, "images", preprocessor)  # its own, where it has other fields too
        if augments and "train_size" in images.settings:
            images = ImagePreprocessor(images.settings | {"size": images.settings["train_size"]})
        augmentation = self._augmentation if augments else PhotoAugment()
        return _ImageFieldReader(samples, ImageReader(samples, images, augmentation, self._options.cache))

    def augment(self, inputs: Batch, draws: Draws) -> Batch:
        if not self.flips:
            return inputs
        if not isinstance(inputs, Mapping):
            return random_flip(inputs, draws)
        if "image_sizes" in inputs:
            flipped = _flip_within(inputs["pixel_values"], inputs["image_sizes"][:, 1:], draws)
        else:
            flipped = random_flip(inputs["pixel_values"], draws)
        return {**inputs, "pixel_values": flipped}

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        return damaged(samples, indices)


class _ImageFieldReader(FieldReader):
    """Says where a damaged image is listed, and what to do about it."""

    def __init__(self, samples: Samples, reader: ImageReader) -> None:
        self._samples = samples
        self._reader = reader

    def __call__(self, index: int) -> np.ndarray:
        try:
            return self._reader(index)
        except UnreadableImage as error:
            name = self._samples.place(index) if error.name == "given" else error.name
            advice = f"{error.reason}.\n`trainctl check` lists all such files. {SKIP_ADVICE.removesuffix('.')}"
            raise UnreadableImage(name, advice) from None

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        return self._reader.reading_ahead(indices, threads)


def _flip_within(images: torch.Tensor, widths: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Mirror half of the images within their own widths, so that their padding stays on the right."""
    chosen = (draws.uniform(1) < 0.5).to(images.device, non_blocking=images.is_cuda)
    columns = torch.arange(images.shape[3], device=images.device)
    columns = torch.where(chosen & (columns < widths), widths - 1 - columns, columns)
    return images.gather(3, columns[:, None, None].expand_as(images))
