"""IoU and Dice from one confusion matrix over a whole split."""

import math
from collections.abc import Sequence

import torch
from torchmetrics import Metric

from trainctl.tasks.by_class import ClassTable, defined, metric_suffixes


class MaskScores(Metric):
    """mIoU, mean Dice and pixel accuracy, and each class's IoU and Dice.

    A mean is over the classes that the split has or that are predicted in it.
    """

    higher_is_better = True
    full_state_update = False
    confusion: torch.Tensor

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self._classes = classes
        by_class = [f"{score}_{suffix}" for score in ("iou", "dice") for suffix in metric_suffixes(classes)]
        self.value_names = ["miou", "dice", "accuracy", *by_class]
        self.add_state("confusion", torch.zeros(len(classes), len(classes), dtype=torch.int64), "sum")

    def update(self, predicted: torch.Tensor, true: torch.Tensor) -> None:
        """Count uint8 masks of one shape. A true value that is no class is void."""
        count = len(self._classes)
        pairs = true.flatten().clamp(max=count).int() * count + predicted.flatten()
        counts = torch.bincount(pairs, minlength=count * count)[: count * count]
        self.confusion += counts.view(count, count).to(self.confusion.device)

    def compute(self) -> dict[str, float]:
        columns = self.table().columns
        correct = int(self.confusion.trace())
        pixels = sum(columns["pixels"])
        means = [torch.tensor(columns[score], dtype=torch.float64).nanmean().item() for score in ("iou", "dice")]
        values = [*means, correct / pixels if pixels else math.nan, *columns["iou"], *columns["dice"]]
        scores = dict(zip(self.value_names, values, strict=True))
        return {"miou": scores["miou"]} | defined(scores)

    def table(self) -> ClassTable:
        confusion = self.confusion.cpu()
        correct = confusion.diag().double()
        true = confusion.sum(1)
        predicted = confusion.sum(0)
        columns = {
            "pixels": true,
            "iou": correct / (true + predicted - correct),
            "dice": 2 * correct / (true + predicted),
            "precision": correct / predicted,
            "recall": correct / true,
        }
        return ClassTable(self._classes, {title: column.tolist() for title, column in columns.items()})
