"""Scores by class, as names of logged metrics and as a table for `trainctl eval`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainctl.core.batch import Batch
from trainctl.utils.tables import aligned
from trainctl.utils.text import printable

_NAME_WIDTH = 32


def metric_suffixes(classes: Sequence[str]) -> list[str]:
    """Return for each class a different word that can be typed in a metric's name, as `traffic_light` can."""
    words = [re.sub(r"[^\w.-]+", "_", name).strip("_")[:64] for name in classes]
    counts = Counter(words)
    return [word if word and counts[word] == 1 else f"{word}#{index}" for index, word in enumerate(words)]


def defined(values: Mapping[str, float]) -> dict[str, float]:
    """Leave out the scores that are NaN, as those of a class that a split does not have."""
    return {name: value for name, value in values.items() if not math.isnan(value)}


@dataclass
class ClassTable:
    """A finished report with a row for each class. A column is counts, or scores that may be NaN."""

    classes: Sequence[str]
    columns: Mapping[str, Sequence[float]]

    def rows(self) -> Iterator[dict[str, Any]]:
        for index, name in enumerate(self.classes):
            cells = {title: column[index] for title, column in self.columns.items()}
            yield {"class": name} | {title: None if math.isnan(cell) else cell for title, cell in cells.items()}

    def lines(self, width: int) -> list[str]:
        table = [["class", *self.columns]]
        for row in self.rows():
            name = printable(row.pop("class"))[:_NAME_WIDTH]
            table.append([name, *map(_format, row.values())])
        return aligned(table)


class MetricReport:
    """The `EvalReport` of a task that has one torchmetric, whose `table` gives a `ClassTable`.

    Args:
        make: Returns a new metric.
        measure: Updates a metric with a batch's outputs and the batch.
    """

    def __init__(self, make: Callable[[], Any], measure: Callable[[Any, Batch, Any], None]) -> None:
        self._make = make
        self._measure = measure
        self._metric = make()

    def update(self, outputs: Any, batch: Batch) -> None:
        self._measure(outputs, batch, self._metric)

    def counts(self) -> dict[str, Any]:
        return self._metric.cpu().metric_state

    def merged(self, counts: Iterable[dict[str, Any]]) -> ClassTable:
        metric = self._make()
        for state in counts:
            for name, value in state.items():  # tensors add up, and lists are joined
                setattr(metric, name, getattr(metric, name) + value)
        return metric.table()


def _format(cell: float | None) -> str:
    if cell is None:
        return "-"
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:.3f}"
