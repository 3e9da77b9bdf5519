"""Learning curves: read from `metrics.csv`, and drawn as SVG."""

import csv
import math
import statistics
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import NamedTuple

from trainctl.storage.files import cause
from trainctl.utils.charts import Axis
from trainctl.utils.messages import log

_MAX_POINTS = 400
# The size of a chart, and the margins around its plot area.
_WIDTH = 520
_HEIGHT = 300
_LEFT = 58
_RIGHT = 16
_TOP = 10
_BOTTOM = 42


class CurvePoint(NamedTuple):
    """One logged value of a metric."""

    step: float
    epoch: float
    value: float


class Curve(NamedTuple):
    """One run's line in a chart."""

    name: str
    css_classes: str
    marker: str  # the outline of the marker at its end, as relative SVG path commands
    points: list[CurvePoint]


def read_curves(run: Path, finished: bool = True) -> dict[str, list[CurvePoint]]:
    """Read the finite values of each metric. A long curve is downsampled by averaging neighbours."""
    curves = defaultdict(list)
    path = run / "metrics.csv"
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            header = file.readline()
            delimiter = max(",;\t", key=header.count)  # a spreadsheet may have saved it again
            names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
            if "step" not in names:
                raise csv.Error("its first line has no column 'step'")
            complete_lines = (line for line in file if finished or line.endswith("\n"))  # a kill can leave half a row
            for row in csv.reader(complete_lines, delimiter=delimiter):
                numbers = _numeric_cells(names, row)
                if "step" in numbers:
                    step = numbers.pop("step")
                    epoch = numbers.pop("epoch", 0.0)
                    for name, value in numbers.items():
                        curves[name].append(CurvePoint(step, epoch, value))
    except (OSError, csv.Error) as error:
        log.warning(f"No curves from {path}: {cause(error)}.")
        return {}
    return {name: _downsample(points) for name, points in curves.items()}


def chart(metric: str, curves: list[Curve]) -> str:
    """Draw one metric's curves as SVG, with earlier curves on top.

    The x axis is in epochs if every run counts them, which makes runs with different batch sizes comparable.
    """
    points = [point for curve in curves for point in curve.points]
    x_name = "epoch" if all(point.epoch for point in points) else "step"
    values = [point.value for point in points]
    # On a linear scale, one run that diverges would flatten the others.
    logarithmic = "loss" in metric and min(values) > 0 and max(values) > 100 * min(values)
    scale = math.log10 if logarithmic else float
    x_axis = Axis.enclosing(0, max(getattr(point, x_name) for point in points))
    y_axis = Axis.enclosing(scale(min(values)), scale(max(values)), min_step=1.0 if logarithmic else 0.0)

    def svg_x(x: float) -> float:
        return round(_LEFT + x_axis.from_low(x) * (_WIDTH - _LEFT - _RIGHT), 1)

    def svg_y(y: float) -> float:
        return round(_TOP + y_axis.from_high(y) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for x in x_axis.ticks:
        parts.append(f'<text x="{svg_x(x)}" y="{_HEIGHT - _BOTTOM + 18}" text-anchor="middle">{x:g}</text>')
    middle = svg_x((x_axis.low + x_axis.high) / 2)
    parts.append(f'<text x="{middle}" y="{_HEIGHT - 4}" text-anchor="middle">{x_name}</text>')
    for y in y_axis.ticks:
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{svg_y(y)}" y2="{svg_y(y)}"/>')
        label = f"1e{y:g}" if logarithmic else f"{y:g}"
        parts.append(f'<text x="{_LEFT - 6}" y="{svg_y(y) + 4:g}" text-anchor="end">{label}</text>')
    for curve in reversed(curves):
        vertices = [(svg_x(getattr(point, x_name)), svg_y(scale(point.value))) for point in curve.points]
        path = " ".join(f"{x},{y}" for x, y in vertices)
        title = f"<title>{escape(curve.name)}</title>"
        marker = f'<path class="mark" d="M{vertices[-1][0]} {vertices[-1][1]}{curve.marker}"/>'
        parts.append(f'<g class="{curve.css_classes}">{title}<polyline points="{path}"/>{marker}</g>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(metric)}">{"".join(parts)}</svg>'


def _numeric_cells(names: list[str], row: list[str]) -> dict[str, float]:
    """Return the cells of a row that hold finite numbers, by column name."""
    numbers = {}
    for name, cell in zip(names, row, strict=False):
        try:
            number = float(cell.replace(",", "."))
        except ValueError:
            continue
        if abs(number) < 1e300:
            numbers[name] = number
    return numbers


def _downsample(points: list[CurvePoint]) -> list[CurvePoint]:
    size = math.ceil(len(points) / _MAX_POINTS)
    chunks = (points[start : start + size] for start in range(0, len(points), size))
    return [CurvePoint(*map(statistics.fmean, zip(*chunk, strict=True))) for chunk in chunks]
