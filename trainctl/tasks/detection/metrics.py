"""COCO's mean average precision over a whole split."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from trainctl.data.boxes.objects import Role
from trainctl.tasks.by_class import ClassTable, defined, metric_suffixes
from trainctl.utils.extras import require

MOST_DETECTIONS = 100
"""Of one class in one image, as COCO scores them."""

_AT_50 = 0  # among COCO's ten thresholds of IoU
_AT_75 = 5
_ANY_AREA = [0, math.inf]
_IGNORED_AREA = -1  # a box whose area is out of range counts neither way


class BoxScores(Metric):
    """mAP over IoU 0.50 to 0.95, at 0.50 and at 0.75, and each class's AP. A class without a true box is left out."""

    higher_is_better = True
    full_state_update = False
    found: list[torch.Tensor]
    true: list[torch.Tensor]

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self._classes = classes
        self.value_names = ["map", "map50", "map75", *(f"ap_{suffix}" for suffix in metric_suffixes(classes))]
        self.add_state("found", [], None)
        self.add_state("true", [], None)

    def update(self, found: torch.Tensor, true: torch.Tensor, position: int | None) -> None:
        """Add one image.

        Args:
            found: A row of x1, y1, x2, y2, class and confidence for each detection.
            true: A row of x1, y1, x2, y2, class and `Role` for each true box.
            position: The image's place in its split. It breaks ties of confidence, whichever rank had the image.
        """
        for state, boxes in ((self.found, found), (self.true, true)):
            # The first row has only the position, so that an image without boxes has one too.
            state.append(torch.cat([boxes.new_full((1, boxes.shape[1]), position or 0), boxes]))

    def compute(self) -> dict[str, float]:
        columns = self.table().columns
        means = [torch.tensor(columns[score], dtype=torch.float64).nanmean().item() for score in ("ap", "ap50", "ap75")]
        scores = dict(zip(self.value_names, [*means, *columns["ap"]], strict=True))
        return {"map": scores["map"]} | defined(scores)

    def table(self) -> ClassTable:
        images = sorted(zip(_arrays(self.found), _arrays(self.true), strict=True), key=lambda pair: pair[0][0, 0])
        found = [boxes[1:] for boxes, _ in images]
        true = [boxes[1:] for _, boxes in images]
        plain = np.concatenate([np.empty(0), *(boxes[boxes[:, 5] == Role.PLAIN, 4] for boxes in true)])
        counts = np.bincount(plain.astype(np.int64), minlength=len(self._classes))
        precision = np.where(counts > 0, _average_precision(found, true, len(self._classes)), np.nan)
        columns = {"boxes": counts, "ap": precision.mean(0), "ap50": precision[_AT_50], "ap75": precision[_AT_75]}
        return ClassTable(self._classes, {title: column.tolist() for title, column in columns.items()})


def _arrays(state: list[torch.Tensor]) -> list[np.ndarray]:
    return [boxes.cpu().double().numpy() for boxes in state]


def _average_precision(found: list[np.ndarray], true: list[np.ndarray], classes: int) -> np.ndarray:
    """Return the AP of shape (thresholds, classes), given each image's detections and true boxes."""
    library = require("faster_coco_eval", "vision")

    def dataset(images: list[np.ndarray], are_true: bool) -> Any:
        rows = ((image, row) for image, boxes in enumerate(images, start=1) for row in boxes.tolist())
        annotations = [_annotation(number, image, row, are_true) for number, (image, row) in enumerate(rows, start=1)]
        return library.COCO(
            {
                "images": [{"id": image} for image in range(1, len(images) + 1)],
                "categories": [{"id": index} for index in range(classes)],
                "annotations": annotations,
            }
        )

    if not any(map(len, found)) or not any(map(len, true)):
        return np.zeros((10, classes))
    evaluation = library.COCOeval_faster(dataset(true, True), dataset(found, False), "bbox")
    evaluation.params.maxDets = [MOST_DETECTIONS]
    evaluation.params.areaRng = [_ANY_AREA]
    evaluation.params.areaRngLbl = ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0].mean(1)


def _annotation(number: int, image: int, row: list[float], is_true: bool) -> dict[str, Any]:
    left, top, right, bottom, label, last = row
    width = right - left
    height = bottom - top
    annotation = {"id": number, "image_id": image, "category_id": int(label), "bbox": [left, top, width, height]}
    if not is_true:
        return annotation | {"area": width * height, "iscrowd": 0, "score": last}
    area = _IGNORED_AREA if last == Role.DIFFICULT else width * height
    return annotation | {"area": area, "iscrowd": int(last == Role.CROWD)}
