"""Learning curves: read from `metrics.csv`, and drawn as SVG."""

import csv
import math
import statistics
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import NamedTuple

from trainctl.storage.files import cause
from trainctl.utils.messages import log

_MOST_POINTS = 400
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 300, 58, 16, 10, 42


class Point(NamedTuple):
    step: float
    epoch: float
    value: float


class Line(NamedTuple):
    name: str
    style: str  # its CSS classes
    mark: str  # the outline of the mark at its end, as relative path commands
    points: list[Point]


def read_curves(run: Path, finished: bool = True) -> dict[str, list[Point]]:
    """The finite values of each metric. A long curve is thinned by averaging neighbours."""
    curves, path = defaultdict(list), run / "metrics.csv"
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            header = file.readline()
            delimiter = max(",;\t", key=header.count)  # a spreadsheet may have saved it again
            names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
            if "step" not in names:
                raise csv.Error("its first line has no column 'step'")
            whole = (line for line in file if finished or line.endswith("\n"))  # a kill can leave half a row
            for row in csv.reader(whole, delimiter=delimiter):
                cells = zip(names, row, strict=False)
                numbers = {name: number for name, cell in cells if (number := _number(cell)) is not None}
                if (step := numbers.pop("step", None)) is not None:
                    epoch = numbers.pop("epoch", 0.0)
                    for name, value in numbers.items():
                        curves[name].append(Point(step, epoch, value))
    except (OSError, csv.Error) as error:
        log.warning(f"No curves from {path}: {cause(error)}.")
        return {}
    return {name: _thinned(points) for name, points in curves.items()}


def chart(metric: str, lines: list[Line]) -> str:
    """Earlier lines are drawn on top. Epochs make runs with different batch sizes comparable, where all count them."""
    axis = "epoch" if all(point.epoch for line in lines for point in line.points) else "step"
    values = [point.value for line in lines for point in line.points]
    # One run that blows up would flatten the others.
    logarithmic = "loss" in metric and min(values) > 0 and max(values) > 100 * min(values)
    scale = math.log10 if logarithmic else float
    xs = _ticks(0, max(getattr(point, axis) for line in lines for point in line.points))
    ys = _ticks(scale(min(values)), scale(max(values)), least_step=float(logarithmic))

    def across(x: float) -> float:
        return round(_LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        return round(_TOP + (ys[-1] - y) / (ys[-1] - ys[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<text x="{across(x)}" y="{_HEIGHT - _BOTTOM + 18}" text-anchor="middle">{x:g}</text>' for x in xs]
    parts.append(f'<text x="{across((xs[0] + xs[-1]) / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{axis}</text>')
    for y in ys:
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{down(y)}" y2="{down(y)}"/>')
        label = f"1e{y:g}" if logarithmic else f"{y:g}"
        parts.append(f'<text x="{_LEFT - 6}" y="{down(y) + 4:g}" text-anchor="end">{label}</text>')
    for line in reversed(lines):
        places = [(across(getattr(point, axis)), down(scale(point.value))) for point in line.points]
        path = " ".join(f"{x},{y}" for x, y in places)
        end = f'<path class="mark" d="M{places[-1][0]} {places[-1][1]}{line.mark}"/>'
        parts.append(f'<g class="{line.style}"><title>{escape(line.name)}</title><polyline points="{path}"/>{end}</g>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(metric)}">{"".join(parts)}</svg>'


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if abs(number) < 1e300 else None


def _thinned(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / _MOST_POINTS)
    chunks = (points[start : start + size] for start in range(0, len(points), size))
    return [Point(*map(statistics.fmean, zip(*chunk, strict=True))) for chunk in chunks]


def _ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-6 * abs(high) + 1e-300:
        low, high = low - (abs(low) * 0.1 or 0.5), high + (abs(high) * 0.1 or 0.5)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(least_step, next(power * each for each in (1, 2, 5, 10, 20) if power * each * 5 >= high - low))
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
