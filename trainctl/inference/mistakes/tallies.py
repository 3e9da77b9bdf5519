"""The counts behind the report's scores by class and its calibration plot."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from trainctl.core.batch import Batch
from trainctl.core.task import Task
from trainctl.utils.intervals import JACKKNIFE_GROUPS, Interval, jackknife, wilson

CALIBRATION_BINS = 10


class Estimate(NamedTuple):
    """A score, with its 95% interval if it has one."""

    value: float
    interval: Interval | None


ClassRow = dict[str, str | int | Estimate | None]


class ClassCounts:
    """How often each class is true, is predicted, and is both."""

    def __init__(self) -> None:
        self._true: Counter[str] = Counter()
        self._predicted: Counter[str] = Counter()
        self._both: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._true)

    def add(self, true: Collection[str], predicted: Collection[str]) -> None:
        """Count one sample."""
        self._true.update(true)
        self._predicted.update(predicted)
        self._both.update(name for name in true if name in predicted)

    def rows(self, names: list[str]) -> Iterator[ClassRow]:
        """Yield the scores of each class that occurs."""
        for name in names:
            true, predicted, both = self._true[name], self._predicted[name], self._both[name]
            if not true + predicted:
                continue
            # F1 is 2J / (1 + J) of the share J of hits among the samples that have the class either way.
            overlap = both / (true + predicted - both)
            f1, low, high = (2 * share / (1 + share) for share in (overlap, *wilson(both, true + predicted - both)))
            scores = {
                "precision": _share(both, predicted),
                "recall": _share(both, true),
                "f1": Estimate(f1, (low, high)),
            }
            yield {"class": name, "samples": true, **scores}


class GroupedReports:
    """The task's own report, kept for groups of the samples, so that each of its scores gets a jackknife interval."""

    def __init__(self, task: Task) -> None:
        self._reports = [report for _ in range(JACKKNIFE_GROUPS) if (report := task.eval_report()) is not None]
        self._samples = 0

    def __bool__(self) -> bool:
        return bool(self._reports)

    def add(self, outputs: Any, sample: Batch) -> None:
        """Count one sample."""
        self._reports[self._samples % JACKKNIFE_GROUPS].update(outputs, sample)
        self._samples += 1

    def rows(self) -> Iterator[ClassRow]:
        """Yield the report's rows. With fewer samples than groups, the scores have no intervals."""
        counts = [report.counts() for report in self._reports]
        merge = self._reports[0].merged
        groups = range(JACKKNIFE_GROUPS if self._samples >= JACKKNIFE_GROUPS else 0)
        partial_tables = [list(merge(counts[:group] + counts[group + 1 :]).rows()) for group in groups]
        for index, row in enumerate(merge(counts).rows()):
            for name, value in row.items():
                if isinstance(value, float):
                    values = [table[index][name] for table in partial_tables]
                    row[name] = Estimate(value, jackknife(value, values) if values and None not in values else None)
            yield {name: value for name, value in row.items() if not name.startswith("predicted ")}


class Bin(NamedTuple):
    """The predictions whose confidences lie in one tenth of the range."""

    size: int
    confidence: float
    accuracy: Estimate


class Calibration:
    """How often predictions of each confidence are right."""

    def __init__(self) -> None:
        self._sizes = [0] * CALIBRATION_BINS
        self._correct = [0] * CALIBRATION_BINS
        self._confidences = [0.0] * CALIBRATION_BINS

    def add(self, confidence: float, is_correct: bool) -> None:
        """Count one prediction."""
        if math.isnan(confidence):
            return
        index = min(int(confidence * CALIBRATION_BINS), CALIBRATION_BINS - 1)
        self._sizes[index] += 1
        self._correct[index] += is_correct
        self._confidences[index] += confidence

    def bins(self) -> list[Bin]:
        """Return the bins that are not empty."""
        return [
            Bin(size, total / size, Estimate(correct / size, wilson(correct, size)))
            for size, correct, total in zip(self._sizes, self._correct, self._confidences, strict=True)
            if size
        ]

    def expected_error(self) -> float:
        """Return the mean distance between a prediction's bin's confidence and its accuracy."""
        return sum(part.size * abs(part.confidence - part.accuracy.value) for part in self.bins()) / sum(self._sizes)


def _share(successes: int, trials: int) -> Estimate | None:
    return Estimate(successes / trials, wilson(successes, trials)) if trials else None
