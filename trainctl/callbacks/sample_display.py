"""One sample of a batch with its prediction, turned into what a person can read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.data.image.grid import label_text, to_pil_images
from trainctl.data.image.overlays import draw_prediction, legible, summary
from trainctl.data.preprocessors import preprocessor_for, takes_raw_inputs

_MOST_CHARACTERS = 500
_MOST_VALUES = 8


class ShownSample(NamedTuple):
    """A sample's picture, if it has one, and its lines of text."""

    image: Image | None
    lines: dict[str, str]
    """`predicted`, `label` and `input`, as far as they are known."""
    target_image: Image | None = None
    """Where the prediction is drawn on `image`, the same picture with the target drawn on it."""


class SampleDisplay:
    """Shows a sample by the preprocessor's `decode`. Without that, a tensor is shown as a picture or as numbers."""

    def __init__(self, info: DataInfo, outputs: OutputSpec) -> None:
        self._info = info
        self._outputs = outputs
        self._preprocessor = preprocessor_for(info) if takes_raw_inputs(info) else None

    def __call__(self, sample: Batch, prediction: Mapping[str, Any]) -> ShownSample:
        """Show a batch of one, given its row from `Task.predict`."""
        inputs, *rest = sample if isinstance(sample, tuple | list) else [sample]
        if self._outputs.is_drawn and (drawn := self._drawn(inputs, rest[0] if rest else None, prediction)):
            return drawn
        has_label = bool(rest) and isinstance(rest[0], torch.Tensor | list | tuple)
        label = label_text(rest[0][0], self._info) if has_label else ""
        decoded = self._decode(inputs)
        lines = {"predicted": self._verdict(prediction, label), "label": label, "input": decoded.get("text", "")}
        return ShownSample(decoded.get("image"), {name: _one_line(text) for name, text in lines.items() if text})

    def _drawn(self, inputs: Any, targets: Any, row: Mapping[str, Any]) -> ShownSample | None:
        """Draw the prediction and the target on a copy of the image each, or return None if there is no image."""
        decoded = self._decode(inputs)
        image = decoded.get("image")
        if image is None:
            return None
        picture = draw_prediction(legible(image), row, self._outputs, decoded.get("size", image.size))
        target = (
            self._preprocessor.draw_target(inputs, targets, self._info.classes or []) if self._preprocessor else None
        )
        return ShownSample(picture, {"predicted": _one_line(summary(row, self._outputs))}, target)

    def _verdict(self, row: Mapping[str, Any], label: str) -> str:
        if "prediction" not in row:
            return "; ".join(f"{name} {_format(value)}" for name, value in row.items())
        text = _format(row["prediction"])
        if isinstance(row.get("confidence"), float):
            text += f" ({row['confidence']:.0%})"
        # Only names can be right or wrong.
        is_name = isinstance(row["prediction"], str) and label in (self._info.classes or ())
        return f"{text} WRONG" if is_name and label != row["prediction"] else text

    def _decode(self, inputs: Any) -> dict[str, Any]:
        decoded = self._preprocessor.decode(inputs) if self._preprocessor else {}
        tensor = inputs.get("pixel_values") if isinstance(inputs, Mapping) else inputs
        if decoded or not isinstance(tensor, torch.Tensor):
            return decoded
        if tensor.ndim == 4 and tensor.shape[1] in (1, 3):
            return {"image": to_pil_images(tensor, self._info.preprocessing)[0]}
        return {"text": _format(tensor.flatten()[: _MOST_VALUES + 1].tolist())}


def _format(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    items = [_format(item) for item in value[:_MOST_VALUES]]
    if len(value) > _MOST_VALUES:
        items.append("...")
    return ", ".join(items) or "nothing"


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
