"""One sample of a batch, turned back into what a person can read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.data.image.grid import label_text, visible
from trainctl.utils.extras import require

_MOST_CHARACTERS, _MOST_VALUES = 500, 8


class Specimen(NamedTuple):
    image: Image | None
    lines: dict[str, str]
    """`predicted`, `label` and `input`, as far as they are known."""


class Specimens:
    def __init__(self, info: DataInfo) -> None:
        self._info, self._decode = info, _decoder(info.preprocessing.get("tokenizer") or {})

    def __call__(self, sample: Batch, prediction: Mapping[str, Any]) -> Specimen:
        """`sample` is a batch of one, and `prediction` its row from `Task.predict`."""
        inputs, *rest = sample if isinstance(sample, tuple | list) else [sample]
        image, predicted = self._image(inputs), _spelled(prediction.get("prediction"))
        label = label_text(rest[0][0], self._info) if rest and isinstance(rest[0], torch.Tensor | list | tuple) else ""
        # Only names can be right or wrong.
        named = isinstance(prediction.get("prediction"), str) and label in (self._info.classes or ())
        if isinstance(confidence := prediction.get("confidence"), float):
            predicted += f" ({confidence:.0%})"
        if named and label != prediction["prediction"]:
            predicted += " WRONG"
        lines = {"predicted": predicted, "label": label, "input": self._text(inputs, image is not None)}
        return Specimen(image, {name: _one_line(text) for name, text in lines.items() if text})

    def _image(self, inputs: Any) -> Image | None:
        named = inputs if isinstance(inputs, Mapping) else {"pixel_values": inputs}
        pixels = named.get("pixel_values")
        if not isinstance(pixels, torch.Tensor) or pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
            return None
        if (mask := named.get("pixel_mask")) is not None:  # the padding is right and below
            pixels = pixels[:, :, : int(mask[0, :, 0].sum()), : int(mask[0, 0].sum())]
        return visible(pixels, self._info.preprocessing)[0]

    def _text(self, inputs: Any, pictured: bool) -> str:
        if isinstance(inputs, Mapping) and "input_ids" in inputs and self._decode:
            tokens, mask = inputs["input_ids"][0], inputs.get("attention_mask")
            return self._decode((tokens if mask is None else tokens[mask[0].bool()]).tolist())
        if isinstance(inputs, torch.Tensor) and not pictured:
            return _spelled(inputs.flatten()[: _MOST_VALUES + 1].tolist())
        return ""


def _decoder(tokenizer: Mapping[str, Any]) -> Callable[[list[int]], str] | None:
    if "definition" in tokenizer:
        return require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"]).decode
    words = tokenizer.get("vocabulary")
    return (lambda tokens: " ".join(words[token] for token in tokens)) if words else None


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join([*map(_spelled, value[:_MOST_VALUES]), *["..."] * (len(value) > _MOST_VALUES)]) or "nothing"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
