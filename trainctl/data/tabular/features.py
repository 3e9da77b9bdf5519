"""What a model has learned of each input column, and how a column's values become its inputs."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any

import numpy as np

from trainctl.data.tabular.cells import Kind, Notation
from trainctl.data.tabular.dates import EPOCH

UNSEEN = 0
"""The index, within its column, of every category that was not learned."""
MAX_CATEGORIES = 10_000
_SOFT_LIMIT = 3.0  # in spreads from the centre. Values beyond it grow only as their logarithm does
_CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


@dataclass
class Feature:
    """One input column. It is stored in the checkpoint as plain values.

    Attributes:
        name: Its name in the training table.
        kind: What its cells are.
        notation: How the training table wrote those that read in two ways.
        unit: The currency sign or percent sign that its numbers had, if any.
        centre: The median of a number, or of a date in days since 1970.
        spread: The distance from the centre that is scaled to about 1.
        marks_gaps: Whether the model has an input that is 1 for a gap. It has if the training rows had gaps.
        cycles: For a date, the periods in days whose phases are inputs too.
        categories: The learned categories as they were first written, commonest first. A gap is the empty one.
    """

    name: str
    kind: Kind
    notation: Notation = field(default_factory=Notation)
    unit: str = ""
    centre: float = 0.0
    spread: float = 1.0
    marks_gaps: bool = False
    cycles: list[float] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> "Feature":
        return replace(cls(**stored), notation=Notation(**stored.get("notation", {})))

    def to_plain(self) -> dict[str, Any]:
        """Return the attributes that apply to its kind."""
        others = {"number": ("cycles", "categories"), "date": ("unit", "categories")}
        if self.kind == "category":
            return {"name": self.name, "kind": self.kind, "categories": self.categories}
        return {key: value for key, value in asdict(self).items() if key not in others[self.kind]}

    @property
    def width(self) -> int:
        """How many of the model's numbers a number or a date becomes."""
        return 1 + 2 * len(self.cycles) + (1 if self.marks_gaps else 0)

    def learn_scale(self, values: np.ndarray) -> None:
        """Fit a number or a date to its training values, of which NaN is a gap."""
        known = values[~np.isnan(values)]
        self.marks_gaps = len(known) < len(values)
        if not len(known):
            return
        low, middle, high = np.quantile(known, [0.25, 0.5, 0.75])
        self.centre = float(middle)
        # The interquartile range of a normal distribution is 1.349 standard deviations. It is 0 where most are equal.
        self.spread = float((high - low) / 1.349 or known.std() or 1.0)
        if self.kind == "date":
            has_times = bool((known % 1).any())
            span = known.max() - known.min()
            periods = [period for name, period in _CYCLES.items() if name != "day" or has_times]
            self.cycles = [period for period in periods if span >= period]

    def learn_categories(self, counts: Counter[str], spellings: dict[str, str], min_count: int) -> None:
        """Keep the categories that occur `min_count` times, given their counts and spellings by key."""
        keys = sorted((key for key, count in counts.items() if count >= min_count), key=lambda key: (-counts[key], key))
        self.categories = [spellings[key] for key in keys[:MAX_CATEGORIES]]

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Turn numbers or days, with NaN for gaps, into float32 inputs of shape (rows, width). A gap gives zeros."""
        columns = [_SOFT_LIMIT * np.arcsinh((values - self.centre) / (self.spread * _SOFT_LIMIT))]
        for period in self.cycles:
            angles = 2 * np.pi * (values % period) / period
            columns += [np.sin(angles), np.cos(angles)]
        if self.marks_gaps:
            columns.append(np.isnan(values))
        return np.nan_to_num(np.stack(columns, 1)).astype(np.float32)

    def unscale(self, inputs: list[float]) -> str:
        """Write the number or the date that one row of `scale`'s result stands for."""
        if self.marks_gaps and inputs[-1]:
            return ""
        value = self.centre + self.spread * _SOFT_LIMIT * math.sinh(inputs[0] / _SOFT_LIMIT)
        return self.show(round(value, 5 - math.floor(math.log10(self.spread))))  # float32 keeps no more

    def show(self, value: float) -> str:
        """Write a number, or the date that a number of days stands for."""
        if self.kind == "date":
            return (EPOCH + timedelta(days=value, hours=1 / 60)).date().isoformat()
        return f"{value:.10g}"
