"""The loss curves and the latest scores, in bounded memory however long the run."""

import csv
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainctl.serving.messages import Point

_MOST_POINTS = 400


class History:
    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self._buckets: dict[str, list[tuple[float, float, int]]] = {"train/loss": [], "val/loss": []}  # sums, count
        self.step = 0  # of the latest row
        self._width = dict.fromkeys(self._buckets, 1)

    def read(self, folder: Path | None, last_step: float = math.inf) -> None:
        """What earlier processes logged. Without a sound `metrics.csv` the curve just starts here."""
        if folder is None:
            return
        with suppress(OSError, ValueError, TypeError, KeyError, csv.Error), (folder / "metrics.csv").open() as file:
            whole = (line for line in file if line.endswith("\n"))  # a live or killed run can leave half a row
            for row in csv.DictReader(whole):
                if (step := int(row["step"])) <= last_step:
                    self.add(step, {name: float(cell) for name, cell in row.items() if cell})

    def add(self, step: int, row: Mapping[str, float]) -> None:
        self.step = step
        self.scores |= {name: float(row[name]) for name in row if name == "train/loss" or name.startswith("val")}
        for name, buckets in self._buckets.items():
            if math.isfinite(value := float(row.get(name, math.nan))):
                buckets.append((step, value, 1))
                if len(buckets) > 1 and buckets[-2][2] < self._width[name]:
                    buckets[-2:] = [_merged(buckets[-2:])]
                if len(buckets) > _MOST_POINTS:
                    buckets[:] = [_merged(buckets[at : at + 2]) for at in range(0, len(buckets), 2)]
                    self._width[name] *= 2

    def curves(self) -> dict[str, list[Point]]:
        """Once there are too many rows to draw, a point is the mean of several."""
        return {name: [(x / n, y / n) for x, y, n in buckets] for name, buckets in self._buckets.items() if buckets}


def _merged(buckets: list[tuple[float, float, int]]) -> tuple[float, float, int]:
    steps, values, counts = zip(*buckets, strict=True)
    return sum(steps), sum(values), sum(counts)
