"""The task of object detection."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import EvalReport, ExportSpec, OutputSpec
from trainctl.core.schema import Fraction
from trainctl.core.task import Loss, Task
from trainctl.data.boxes.preprocessor import BoxPreprocessor
from trainctl.data.framed.frame import fitted
from trainctl.data.framed.preprocessor import Inputs, photo_sizes
from trainctl.tasks.by_class import MetricReport
from trainctl.tasks.detection.detectors import (
    Detections,
    count_outputs,
    detect,
    keep_size,
    prepare_detector,
    sharing_features,
    summed_losses,
)
from trainctl.tasks.detection.exported import exportable
from trainctl.tasks.detection.metrics import BoxScores
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require


class Detection(Task):
    """A box and a class for each object: the detector's own losses, and COCO's mAP.

    Args:
        model: One of torchvision's detectors, with an output for each class and one for the background. It is given
            images at the data's size, and no longer scales them itself.
        threshold: The confidence above which `predict` gives a box. It does not affect the scores.
        num_classes: The number of outputs that the data needs, which the data gives.
    """

    monitor = ("val/map", "max")
    loss_decomposes = True
    predict_options = ("threshold",)

    def __init__(self, model: nn.Module, threshold: Fraction = 0.5, num_classes: int | None = None) -> None:
        super().__init__(model)
        prepare_detector(model)
        outputs = count_outputs(model)
        if num_classes and outputs not in (None, num_classes):
            raise InputError(
                f"The detector has {outputs} classes, but the data needs {num_classes}, with the background. "
                "Leave 'model.num_classes' unset."
            )
        self.threshold = threshold

    @staticmethod
    def check_config(**options: Any) -> None:
        """Say now, and not after an epoch, that the library for the scores is missing."""
        require("faster_coco_eval", "vision")

    def setup(self, info: DataInfo, outputs: Any) -> None:
        self.classes = info.classes or []
        self._category_ids = info.extra.get("category_ids")
        self._preprocessor = BoxPreprocessor(info.preprocessing)
        keep_size(self.model, self._preprocessor.frame)  # for a caller who uses the model without the task

    def networks(self) -> list[nn.Module]:
        """Only the backbone is compiled, since the shapes after it depend on the boxes."""
        return [self.model.get_submodule("backbone")]

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return the `losses` and their `count` if the batch has targets, and outside training the detections.

        Those are `boxes` in each photo's own pixels, `labels` from 0 and `scores`, with a label of -1 for padding.
        """
        inputs, targets = batch
        if not isinstance(inputs, Mapping) or (targets is not None and "boxes" not in targets):
            raise InputError("task=detection needs images with boxes. Use +recipe=detection, or data=box_folder.")
        images = inputs["pixel_values"]
        if self.training:
            return self._losses(images, targets)
        with sharing_features(self.model):
            outputs = _in_photos(detect(self.model, images), dict(inputs))
            return outputs if targets is None else outputs | self._losses(images, targets)

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        if self.training:  # in evaluation they would crowd the scores out of the line that is printed
            for name, total in outputs["losses"].items():
                self.log(f"loss_{name.removeprefix('loss_')}", total, outputs["count"])
        return Loss(torch.stack(list(outputs["losses"].values())).sum(), outputs["count"])

    def metrics(self) -> dict[str, BoxScores]:
        return {"boxes": BoxScores(self.classes)}

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Any]) -> None:
        self._measure(outputs, batch, metrics["boxes"])

    def eval_report(self) -> EvalReport:
        return MetricReport(lambda: BoxScores(self.classes), self._measure)

    def labels(self, batch: Batch) -> list[Any]:
        """Say how many objects of each class each image has."""
        rows = zip(batch[1]["labels"].tolist(), batch[1]["count"], strict=True)
        counts = (Counter(labels[:count]).most_common() for labels, count in rows)
        return [
            ", ".join(f"{number} {self.classes[label]}" for label, number in found) or "nothing" for found in counts
        ]

    def predict(self, outputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """A row's `prediction` lists the objects above the threshold, the surest first."""
        return [{"prediction": self._objects(found)} for found in _found(outputs)]

    def output_spec(self) -> OutputSpec:
        return OutputSpec("boxes", self.classes, threshold=self.threshold, ids=self._category_ids)

    def export_spec(self) -> ExportSpec:
        return exportable(self.model, self._preprocessor)

    def _losses(self, images: torch.Tensor, targets: Any) -> dict[str, Any]:
        rows = zip(targets["boxes"], targets["labels"], targets["count"], strict=True)
        by_image = [{"boxes": boxes[:count], "labels": labels[:count] + 1} for boxes, labels, count in rows]
        sums, count = summed_losses(self.model, images, by_image, targets["seed"])
        return {"losses": sums, "count": count}

    def _measure(self, outputs: Any, batch: Batch, scores: BoxScores) -> None:
        targets = batch[1]
        for index, found in enumerate(_found(outputs)):
            if "truth" in targets:
                scores.update(
                    found, targets["truth"][index, : targets["truth_count"][index]], targets["position"][index]
                )
            else:  # a training sample, whose photo is the frame
                count = targets["count"][index]
                labels = targets["labels"][index, :count, None].float()
                scores.update(found, torch.cat([targets["boxes"][index, :count], labels, 0 * labels], 1), None)

    def _objects(self, found: torch.Tensor) -> list[dict[str, Any]]:
        return [
            {"label": self.classes[int(label)], "confidence": confidence, "box": box}
            for *box, label, confidence in found.tolist()
            if confidence > self.threshold
        ]


def _in_photos(detections: Detections, inputs: Inputs) -> dict[str, torch.Tensor]:
    """Stack detections, with their boxes moved from the frame to each photo. Those in the padding are dropped."""
    height, width = inputs["pixel_values"].shape[2:]
    columns: dict[str, list[torch.Tensor]] = {"boxes": [], "labels": [], "scores": []}
    for found, photo in zip(detections, photo_sizes(inputs), strict=True):
        corner = found["boxes"].new_tensor(photo * 2, dtype=torch.float32)
        scaled = corner.new_tensor(fitted(photo, (width, height)) * 2)
        boxes = torch.minimum(found["boxes"].detach().float() * corner / scaled, corner)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & (found["labels"] > 0)
        columns["boxes"].append(boxes[kept])
        columns["labels"].append(found["labels"][kept] - 1)
        columns["scores"].append(found["scores"].detach()[kept].float())
    return {name: pad_sequence(rows, True, -1 if name == "labels" else 0) for name, rows in columns.items()}


def _found(outputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return each image's detections as rows of x1, y1, x2, y2, class and confidence."""
    table = torch.cat([outputs["boxes"], outputs["labels"][..., None].float(), outputs["scores"][..., None]], 2)
    return [image[image[:, 4] >= 0] for image in table]
