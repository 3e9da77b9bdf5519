"""The counters that fill the per-class report during an evaluation."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainctl.core.batch import Batch
from trainctl.tasks.supervised.class_report import ClassReport, ClassScore


class ConfusionCounter:
    """The evaluation report of classification. It keeps only the pairs that occur, so many classes cost little.

    Args:
        classes: The names, by index.
        true_classes: Returns each sample's or position's class, and a negative number where it is ignored.
    """

    def __init__(self, classes: list[str], true_classes: Callable[[torch.Tensor, Batch], torch.Tensor]) -> None:
        self._classes = classes
        self._true_classes = true_classes
        self._pairs: Counter[tuple[int, int]] = Counter()

    def update(self, outputs: torch.Tensor, batch: Batch) -> None:
        pairs = torch.stack([self._true_classes(outputs, batch).flatten(), outputs.argmax(1).flatten()], dim=1)
        self._pairs.update(map(tuple, pairs[pairs[:, 0] >= 0].tolist()))

    def counts(self) -> Counter[tuple[int, int]]:
        return self._pairs

    def merged(self, counts: Iterable[Any]) -> ClassReport:
        return ClassReport.from_pairs(self._classes, sum(counts, Counter()))


class LabelCounter:
    """The evaluation report of multi-label classification: how often each label is true, is predicted, and both.

    Args:
        classes: The names, by index.
        threshold: The probability above which a label is predicted.
    """

    def __init__(self, classes: list[str], threshold: float) -> None:
        self._classes = classes
        self._threshold = threshold
        self._counts = torch.zeros(len(classes), 3, dtype=torch.int64)

    def update(self, outputs: torch.Tensor, batch: Batch) -> None:
        true = batch[1] > 0.5
        predicted = outputs.float().sigmoid() > self._threshold
        counts = torch.stack([true, predicted, true & predicted], dim=-1).transpose(0, 1)
        self._counts += counts.reshape(len(self._classes), -1, 3).sum(1).cpu()

    def counts(self) -> torch.Tensor:
        return self._counts

    def merged(self, counts: Iterable[Any]) -> ClassReport:
        totals = torch.stack(list(counts)).sum(0).tolist()
        return ClassReport([ClassScore(name, *numbers) for name, numbers in zip(self._classes, totals, strict=True)])
