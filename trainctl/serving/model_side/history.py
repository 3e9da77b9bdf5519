"""The metrics that the page shows."""

import csv
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainctl.serving.messages import Point

_MAX_POINTS = 400


class _Bucket(NamedTuple):
    """Consecutive logged values that are drawn as one point."""

    step_sum: float
    value_sum: float
    size: int


class MetricHistory:
    """The loss curves and the latest metrics, in bounded memory however long the run."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.step = 0  # of the latest row
        self._buckets: dict[str, list[_Bucket]] = {"train/loss": [], "val/loss": []}
        self._bucket_size = dict.fromkeys(self._buckets, 1)

    def read(self, folder: Path | None, last_step: float = math.inf) -> None:
        """Add the rows of a run's `metrics.csv` up to `last_step`. A missing or invalid file is not an error."""
        if folder is None:
            return
        with suppress(OSError, ValueError, TypeError, KeyError, csv.Error), (folder / "metrics.csv").open() as file:
            complete_lines = (line for line in file if line.endswith("\n"))  # a live or killed run can leave half a row
            for row in csv.DictReader(complete_lines):
                step = int(row["step"])
                if step <= last_step:
                    self.add(step, {name: float(cell) for name, cell in row.items() if cell})

    def add(self, step: int, row: Mapping[str, float]) -> None:
        """Add the metrics that were logged at `step`."""
        self.step = step
        self.latest |= {name: float(row[name]) for name in row if name == "train/loss" or name.startswith("val")}
        for name, buckets in self._buckets.items():
            value = float(row.get(name, math.nan))
            if not math.isfinite(value):
                continue
            buckets.append(_Bucket(step, value, 1))
            if len(buckets) > 1 and buckets[-2].size < self._bucket_size[name]:
                buckets[-2:] = [_merge(buckets[-2:])]
            if len(buckets) > _MAX_POINTS:
                buckets[:] = [_merge(buckets[start : start + 2]) for start in range(0, len(buckets), 2)]
                self._bucket_size[name] *= 2

    def curves(self) -> dict[str, list[Point]]:
        """Return the points of each loss. Once there are too many rows to draw, a point is the mean of several."""
        return {
            name: [(step_sum / size, value_sum / size) for step_sum, value_sum, size in buckets]
            for name, buckets in self._buckets.items()
            if buckets
        }


def _merge(buckets: list[_Bucket]) -> _Bucket:
    step_sums, value_sums, sizes = zip(*buckets, strict=True)
    return _Bucket(sum(step_sums), sum(value_sums), sum(sizes))
