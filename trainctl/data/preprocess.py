"""From a raw image or text to a model's input. Evaluation and prediction both do it with this one class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.data.image.batch_transforms import Normalise
from trainctl.data.image.decode import ImageSource, PixelRanges, decode
from trainctl.data.io.tables import Column
from trainctl.data.text.tokenizer import Tokenizer
from trainctl.utils.errors import InputError

Sample = dict[str, Any]
Inputs = torch.Tensor | dict[str, torch.Tensor]

_FIELDS = {"image": ("image",), "text": ("text",), "image_text": ("image", "text")}


class Preprocessor:
    """Built from `DataInfo.preprocessing`. A model's input is `finish(collate([sample(...), ...]))`.

    That is a float tensor for images, and otherwise a dict of `input_ids`, `attention_mask` and any `pixel_values`.
    A pair of texts also has `token_type_ids`, if the model takes them.
    """

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        if preprocessing.get("type") not in _FIELDS:
            raise InputError("The run's data does not say how an image or a text becomes the model's input.")
        self.settings = preprocessing
        self.fields: tuple[str, ...] = _FIELDS[preprocessing["type"]]
        self.columns: dict[str, Column] = {
            field: preprocessing.get("columns", {}).get(field, field) for field in self.fields
        }
        if "image" in self.fields:
            self._normalise = Normalise(preprocessing["mean"], preprocessing["std"])
            self.pixel_ranges: PixelRanges | None = preprocessing.get("pixel_ranges")
        if "text" in self.fields:
            self._tokenizer = Tokenizer(preprocessing["tokenizer"], preprocessing["max_length"])

    def sample(self, image: ImageSource | None = None, text: str | None = None) -> Sample:
        """One input, decoded and tokenized. An image is a path, a file's bytes or a PIL image."""
        sample: Sample = {}
        if "image" in self.fields:
            if image is None:
                raise InputError("The model needs an image.")
            sample["image"] = self.pixels(image)
        if "text" in self.fields:
            if text is None:
                raise InputError("The model needs a text.")
            sample["text"] = self.tokens(text)
        return sample

    def pixels(self, image: ImageSource) -> np.ndarray:
        settings = self.settings
        # A data set of small images is scaled up on the device, and other images must take the same way.
        height, width = settings.get("stored_size", settings["size"])
        crop_ratio, interpolation = settings.get("crop_ratio", 1.0), settings.get("interpolation", "bilinear")
        crop_mode = settings.get("crop_mode", "center")
        border = [round(255 * value) for value in settings["mean"]] if crop_mode == "border" else None
        size = height, width
        return decode(
            image, settings["channels"], size, crop_ratio, interpolation, crop_mode, border, self.pixel_ranges
        )

    def tokens(self, text: str) -> list[int]:
        return self._tokenizer.pair(text) if self.settings.get("text_pairs") else self._tokenizer(text)

    def collate(self, samples: Sequence[Sample]) -> Inputs:
        """Images stay uint8, a quarter of the bytes to move."""
        inputs = {}
        if "text" in self.fields:
            inputs = self._tokenizer.pad([sample["text"] for sample in samples], self.settings.get("segments", False))
        if "image" not in self.fields:
            return inputs
        images = torch.from_numpy(np.stack([sample["image"] for sample in samples])).permute(0, 3, 1, 2)
        return {"pixel_values": images, **inputs} if inputs else images

    def finish(self, inputs: Inputs) -> Inputs:
        """On whichever device `inputs` are."""
        if isinstance(inputs, dict):
            return {name: self._scaled(part) if name == "pixel_values" else part for name, part in inputs.items()}
        return self._scaled(inputs)

    def _scaled(self, images: torch.Tensor) -> torch.Tensor:
        images, size = self._normalise(images), self.settings["size"]
        if list(images.shape[2:]) != size:
            images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])
        return images


def wanted_by(model: nn.Module, channels: int, keep_size: bool) -> dict[str, Any]:
    """The preprocessing that a pretrained model names, as far as it applies."""
    own = getattr(model, "preprocessing", None)
    if not isinstance(own, Mapping):
        return {}
    wanted = {key: own[key] for key in ("crop_ratio", "crop_mode", "interpolation") if key in own}
    if "size" in own and not keep_size:
        wanted["size"] = list(own["size"])
    for key in {"mean", "std"} & own.keys():
        values = [float(value) for value in own[key]]
        wanted[key] = values if len(values) == channels else [sum(values) / len(values)] * channels
    return dict(sorted(wanted.items()))
