"""The task of semantic segmentation."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from trainctl.core.batch import Batch, rows, to_device
from trainctl.core.info import DataInfo
from trainctl.core.outputs import EvalReport, ExportSpec, OutputSpec
from trainctl.core.schema import NonNegative
from trainctl.core.task import Loss, Task
from trainctl.data.framed.frame import Size
from trainctl.data.framed.preprocessor import Inputs, photo_sizes
from trainctl.data.image.overlays import class_shares
from trainctl.data.masks.preprocessor import VOID, MaskPreprocessor
from trainctl.tasks.by_class import MetricReport
from trainctl.tasks.segmentation.full_size import classes_at_full_size, classes_by_tiles
from trainctl.tasks.segmentation.metrics import MaskScores
from trainctl.tasks.supervised.base import Constant
from trainctl.tasks.supervised.class_weights import ClassWeights, resolve_class_weights
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_MUCH_LARGER = 4  # times the training photos' long side
_VERY_LARGE = 4096  # pixels, just beyond the long side of a phone's usual photo


class Segmentation(Task):
    """A class for each pixel: cross-entropy over the pixels that are not void, and mIoU.

    Args:
        model: Maps images of shape (batch, 3, height, width) to logits of shape (batch, classes, height, width). They
            may be smaller, and may be under `out` or `logits`, as torchvision's and Hugging Face's are.
        dice: The weight of a soft Dice loss that is added to the cross-entropy. It is taken on each image.
        class_weights: Of each class's pixels in the cross-entropy: a list, a mapping from names, or `balanced`, which
            is one over the square root of each class's share of the training pixels.
        tiles: Whether `predict` cuts a photo into tiles of the training photos' size, and does not scale it down whole.
            `auto` does so beyond 4,096 pixels and four times that size.
    """

    monitor = ("val/miou", "max")
    loss_decomposes = True
    predict_options = ("tiles",)
    loss_options = ("dice", "class_weights")

    def __init__(
        self,
        model: nn.Module,
        dice: NonNegative = 0.0,
        class_weights: ClassWeights = None,
        tiles: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(model)
        self.dice = dice
        self.tiles = tiles
        self._class_weights = class_weights
        self._weights: Constant | None = None
        self._has_noted_size = False

    def check_data(self, info: DataInfo) -> None:
        if info.preprocessing.get("type") != "image_with_mask":
            raise InputError(
                "task=segmentation needs images with masks. Use +recipe=segmentation, or data=mask_folder."
            )

    def setup(self, info: DataInfo, outputs: Any) -> None:
        self.classes = info.classes or []
        if outputs is not None and outputs["logits"].shape[1] != len(self.classes):
            count = outputs["logits"].shape[1]
            raise InputError(
                f"The model has {count} outputs for each pixel, but the masks have {len(self.classes)} classes."
            )
        self._preprocessor = MaskPreprocessor(info.preprocessing)
        if self._class_weights is not None:
            pixels = sum(info.extra["class_counts"])
            self._weights = resolve_class_weights(
                self._class_weights, self.classes, info, lambda n: (pixels / n) ** 0.5
            )

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return the `logits` in the frame, with each photo's `width` and `height`."""
        inputs = batch[0]
        return {
            "logits": _logits(self.model, inputs["pixel_values"]),
            "width": inputs["width"],
            "height": inputs["height"],
        }

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        log_probabilities = outputs["logits"].float().log_softmax(1)
        mask = batch[1]["mask"]
        counted = mask != VOID
        targets = torch.where(counted, mask, 0).long()
        weights = counted.float() if self._weights is None else self._weights.like(mask)[targets] * counted
        of_targets = log_probabilities.gather(1, targets[:, None])[:, 0]
        total = -(of_targets * weights).sum()
        if self.dice:
            dice = _soft_dice(log_probabilities.exp(), targets, counted)
            total = total + self.dice * ((1 - dice) * weights.sum((1, 2))).sum()
        return Loss(total, weights.sum())

    def metrics(self) -> dict[str, MaskScores]:
        return {"masks": MaskScores(self.classes)}

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Any]) -> None:
        self._measure(outputs, batch, metrics["masks"])

    def eval_report(self) -> EvalReport:
        return MetricReport(lambda: MaskScores(self.classes), self._measure)

    def labels(self, batch: Batch) -> list[Any]:
        """Return the classes that each mask has."""
        return [[self.classes[index] for index in mask.unique().tolist() if index != VOID] for mask in batch[1]["mask"]]

    def answer(self, inputs: Inputs, top_k: int = 1) -> list[dict[str, Any]]:
        outputs = self((inputs, None))
        answers = []
        for index, (source, size) in enumerate(zip(inputs["source"], photo_sizes(inputs), strict=True)):
            if source is not None and self._goes_in_tiles(size):
                answers.append(self._row(self._tiled(source, inputs["pixel_values"].device)))
            else:
                answers += self.predict(rows(outputs, index, index + 1))
        return answers

    def predict(self, outputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """A row has the `mask`, the classes in it as its `prediction`, and each one's `share` of the pixels."""
        return [self._row(classes) for classes in _classes(outputs)]

    def output_spec(self) -> OutputSpec:
        return OutputSpec("mask", self.classes, "softmax")

    def export_spec(self) -> ExportSpec:
        width, height = self._preprocessor.frame
        examples = self._preprocessor.example
        return ExportSpec(
            _Exported(self.model), "image", [3, height, width], "logits", lambda n: examples(n)["pixel_values"]
        )

    def _measure(self, outputs: Any, batch: Batch, scores: MaskScores) -> None:
        masks = batch[1].get("full_mask", batch[1]["mask"])
        for logits, mask, (width, height) in zip(outputs["logits"], masks, photo_sizes(outputs), strict=True):
            scores.update(classes_at_full_size(logits, (width, height)), mask[:height, :width])

    def _row(self, classes: np.ndarray) -> dict[str, Any]:
        mask = self._preprocessor.mask_image(classes)
        shares = class_shares(mask, self.classes)
        return {"prediction": list(shares), "share": list(shares.values()), "mask": mask}

    def _goes_in_tiles(self, size: Size) -> bool:
        if self.tiles != "auto":
            return self.tiles
        usual = self._preprocessor.settings["photo_size"]
        if max(size) <= _MUCH_LARGER * max(usual):
            return False
        is_tiled = max(size) > _VERY_LARGE
        if not self._has_noted_size:
            self._has_noted_size = True
            way = "cut into tiles. If it shows such a scene in more detail, set task.tiles=false"
            if not is_tiled:
                way = "scaled down. If it shows more ground at the same detail, set task.tiles=true"
            log.warning(f"An image is {size[0]}x{size[1]}, and those in training {usual[0]}x{usual[1]}. It is {way}.")
        return is_tiled

    def _tiled(self, source: bytes | Image.Image, device: torch.device) -> np.ndarray:
        preprocessor = self._preprocessor

        def classify(tiles: list[Image.Image]) -> list[np.ndarray]:
            inputs = to_device(preprocessor.collate([preprocessor.encode(tile) for tile in tiles]), device)
            return _classes(self((preprocessor.to_model(inputs), None)))

        width, height = preprocessor.settings["photo_size"]
        return classes_by_tiles(preprocessor.open(source), (width, height), classify)


class _Exported(nn.Module):
    """A model whose result is always one tensor of logits at the size of its input."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _logits(self.model, images)


def _logits(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    logits = model(images)
    if isinstance(logits, Mapping):
        logits = logits.get("out", logits.get("logits"))
    if not isinstance(logits, torch.Tensor) or logits.ndim != 4:
        raise InputError("task=segmentation needs logits of shape (batch, classes, height, width), as model=smp gives.")
    if logits.shape[2:] != images.shape[2:]:
        logits = F.interpolate(logits, images.shape[2:], mode="bilinear")
    return logits


def _classes(outputs: Any) -> list[np.ndarray]:
    """Return each photo's class indices at its own size."""
    if not outputs["logits"].isfinite().all():
        raise InputError("The model gives values that are not finite.")
    pairs = zip(outputs["logits"], photo_sizes(outputs), strict=True)
    return [classes_at_full_size(logits, size).cpu().numpy() for logits, size in pairs]


def _soft_dice(probabilities: torch.Tensor, targets: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """Return each image's soft Dice score, as the mean over the classes that it has. The result has shape (batch,)."""
    classes = torch.arange(probabilities.shape[1], device=targets.device)[:, None, None]
    true = (targets[:, None] == classes) & counted[:, None]
    true_pixels = true.sum((2, 3))
    overlap = (probabilities * true).sum((2, 3))
    predicted_pixels = (probabilities * counted[:, None]).sum((2, 3))
    scores = 2 * overlap / (predicted_pixels + true_pixels).clamp(min=1)
    return scores.sum(1) / (true_pixels > 0).sum(1).clamp(min=1)
