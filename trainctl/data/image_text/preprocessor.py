"""From an image with a text to a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.image.decode import ImageSource, cut, open_image
from trainctl.data.image.preprocessor import ImagePreprocessor
from trainctl.data.image_text.missing import COMPLETE, NO_IMAGE, NO_TEXT
from trainctl.data.text.preprocessor import TextPreprocessor
from trainctl.utils.errors import InputError

Tensors = dict[str, torch.Tensor]

_MULTIPLE = 32
_LONGEST = 1333 / 800


class ImageTextPreprocessor(Preprocessor):
    """The model gets `pixel_values`, `input_ids` and `attention_mask`.

    Args:
        settings: The `preprocessing` of the data's description, with the keys of images and of texts.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.images = _AspectImages(settings) if settings.get("keep_aspect") else ImagePreprocessor(settings)
        self.texts = TextPreprocessor(settings)
        self.fields = self.images.fields + self.texts.fields

    def encode(self, image: ImageSource | None = None, text: str | None = None) -> dict[str, Any]:
        return self.images.encode(image) | self.texts.encode(text)

    def collate(self, samples: Sequence[dict[str, Any]]) -> Tensors:
        return {"pixel_values": self.images.collate(samples), **self.texts.collate(samples)}

    def to_model(self, inputs: Tensors) -> Tensors:
        return inputs | {"pixel_values": self.images.to_model(inputs["pixel_values"])}

    def example(self, count: int, length: int = 8) -> Tensors:
        rng = np.random.default_rng(count)
        samples = []
        for index in range(count):
            height, width = self.images.decoded_size
            if self.settings.get("keep_aspect"):
                height += _MULTIPLE * (count - index)
                width += _MULTIPLE * (count + 1)
            pixels = self.images.random_pixels(height, width, rng)
            samples.append(
                {"image": pixels, "text": self.texts.random_tokens(length, index, rng), "missing": index % 3}
            )
        return {name: tensor.contiguous() for name, tensor in self.to_model(self.collate(samples)).items()}

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        axes = self.texts.dynamic_axes()
        if self.settings.get("keep_aspect"):
            axes |= {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
        return axes

    def decode(self, inputs: Tensors) -> dict[str, Any]:
        pixels = inputs["pixel_values"]
        if "pixel_mask" in inputs:  # the padding is right and below
            mask = inputs["pixel_mask"][0]
            pixels = pixels[:, :, : int(mask[:, 0].sum()), : int(mask[0].sum())]
        return self.images.decode(pixels) | self.texts.decode(inputs)


class PairPreprocessor(ImageTextPreprocessor):
    """For pairs of which a half may be missing. A missing text is the empty one, and a missing image is all ones.

    With `keep_aspect` the model also gets `pixel_mask`, and with `missing` each sample's code by that name.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.fields = tuple(replace(field, optional=bool(settings["missing"])) for field in self.fields)

    def page_fields(self) -> tuple[InputField, ...]:
        """Let a visitor leave out either half. `predict` allows that only for a model that is told of it."""
        return tuple(replace(field, optional=True) for field in self.fields)

    def encode(self, image: ImageSource | None = None, text: str | None = None) -> dict[str, Any]:
        text = (text or "").strip()
        if image is None or image == "":
            if not text:
                raise InputError("There is neither an image nor a text. The model needs at least one of them.")
            blank = np.zeros((*self.settings["size"], self.settings["channels"]), dtype=np.uint8)
            return {"image": blank, "text": self.texts.tokens(text), "missing": NO_IMAGE}
        return super().encode(image, text) | {"missing": COMPLETE if text else NO_TEXT}

    def collate(self, samples: Sequence[dict[str, Any]]) -> Tensors:
        """Pad the images right and below, to the largest of the batch. `to_model` makes the mask from their sizes."""
        images = [sample["image"] for sample in samples]
        pixels = np.zeros((len(images), *np.max([image.shape for image in images], 0)), dtype=np.uint8)
        for index, image in enumerate(images):
            pixels[index, : image.shape[0], : image.shape[1]] = image
        inputs = {"pixel_values": torch.from_numpy(pixels).permute(0, 3, 1, 2), **self.texts.collate(samples)}
        if self.settings.get("keep_aspect"):
            inputs["image_sizes"] = torch.tensor([image.shape[:2] for image in images])
        inputs["missing"] = torch.tensor([sample.get("missing", COMPLETE) for sample in samples])
        return inputs

    def to_model(self, inputs: Tensors) -> Tensors:
        finished = super().to_model(inputs)
        pixels = finished["pixel_values"]
        missing = finished.pop("missing")
        pixels.masked_fill_((missing == NO_IMAGE).view(-1, 1, 1, 1), 1.0)
        if "image_sizes" in finished:
            sizes = finished.pop("image_sizes")
            rows = torch.arange(pixels.shape[2], device=pixels.device) < sizes[:, :1]
            columns = torch.arange(pixels.shape[3], device=pixels.device) < sizes[:, 1:]
            finished["pixel_mask"] = rows[:, :, None] & columns[:, None, :]
            pixels.masked_fill_(~finished["pixel_mask"][:, None], 0.0)
        if self.settings["missing"]:
            finished["missing"] = missing
        return finished

    def file_candidates(self, cell: str, table: Path) -> list[str]:
        """A published layout keeps its images at `image_place`. SPLIT and CLASS start the table's and file's names."""
        folder = self.settings.get("image_place")
        if folder is None:
            return []
        folder = folder.replace("SPLIT", table.stem.partition("_")[0]).replace("CLASS", cell.rpartition("_")[0])
        return [f"{folder}/{cell}"]


class CompletePairPreprocessor(PairPreprocessor):
    """For pairs that must have both halves."""

    def page_fields(self) -> tuple[InputField, ...]:
        return self.fields

    def encode(self, image: ImageSource | None = None, text: str | None = None) -> dict[str, Any]:
        if image is None or image == "":
            raise InputError("The model needs an image.")
        if not (text or "").strip():
            raise InputError("The model needs a text.")
        return super().encode(image, text)


def image_text_preprocessor(settings: Mapping[str, Any]) -> ImageTextPreprocessor:
    """Build the preprocessor for the stored type `image_text`."""
    return PairPreprocessor(settings) if "missing" in settings else ImageTextPreprocessor(settings)


class _AspectImages(ImagePreprocessor):
    """Images that keep their shapes. `size` is their short side."""

    def pixels(self, image: ImageSource) -> np.ndarray:
        side = self.settings["size"][0]
        opened = open_image(image, self.settings["channels"], side, self.pixel_ranges)
        size = fitted(opened.height, opened.width, side)
        return cut(opened, (0, 0, *opened.size), size, self.settings["interpolation"])

    def to_model(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._normalise(inputs)


def fitted(height: int, width: int, side: int) -> tuple[int, int]:
    """Scale a size so that its short side is `side`, or less if the long one would pass 5/3 of that.

    Both sides are rounded down to a multiple of 32.
    """
    scale = min(side / min(height, width), int(side * _LONGEST) / max(height, width))
    height, width = (max(1, int(each * scale + 0.5) // _MULTIPLE) * _MULTIPLE for each in (height, width))
    return height, width
