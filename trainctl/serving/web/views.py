"""The page's HTML fragments and display texts. Every name and value from a run that goes into HTML is escaped here."""

import base64
import io
import math
from html import escape
from typing import Any, NamedTuple

from PIL.Image import Image

from trainctl.core.outputs import OutputSpec
from trainctl.data.image.overlays import draw_prediction, legible, summary
from trainctl.serving.messages import Point, Status
from trainctl.utils.charts import Axis, round_ticks
from trainctl.utils.errors import RunError

WAITING = "Waiting for the model."
_MAX_METRICS = 5
_MAX_VALUE_CHARACTERS = 2000


class Photo(NamedTuple):
    """An uploaded image at the size that the page shows, and its own width and height."""

    image: Image
    size: tuple[int, int]


def heading(name: str, model: str) -> str:
    """Render the run's name and the model's description."""
    return f'<header class="top"><h1>{escape(name)}</h1><span>{escape(model)}</span></header>'


def weights(first: int, last: int | None = None) -> str:
    """Return the sentence that names the steps whose weights gave an output."""
    return f"Weights of step {first:,}." if last in (None, first) else f"Weights of steps {first:,} to {last:,}."


def prediction(
    row: dict[str, Any], outputs: OutputSpec, photo: Photo | None = None
) -> tuple[dict[str, float] | str, str]:
    """Return what the output component shows for a prediction row, and a note on it.

    Classes and labels are shown as confidences by name, masks and boxes as HTML of the `photo` with them drawn on it,
    and any other row as text.
    """
    if photo is not None:
        return _overlay(row, outputs, photo)
    if outputs.kind == "values":
        return _format_row(row, outputs.names or []), ""
    if outputs.kind == "labels":
        pairs = list(zip(row["prediction"], row["confidence"], strict=True))
    else:
        suffixes = [name.removeprefix("prediction") for name in row if name.startswith("prediction")]
        pairs = [(row[f"prediction{suffix}"], row.get(f"confidence{suffix}")) for suffix in suffixes]
    if not all(isinstance(confidence, float) and math.isfinite(confidence) for _, confidence in pairs):
        raise RunError("The model gives no finite confidence for this input.")
    note = ""
    if outputs.threshold is not None:
        above = ", ".join(str(name) for name, confidence in pairs if confidence > outputs.threshold) or "none"
        note = f"Above {outputs.threshold:.0%}: {above}."
    return {str(name): confidence for name, confidence in pairs}, note


def status(run: Status) -> str:
    """Render a run's phase, step, latest metrics and loss curves."""
    total = f"<small> / {run.total_steps:,}</small>" if run.total_steps else ""
    metrics = sorted(run.metrics.items(), key=lambda metric: metric[0] != "train/loss")[:_MAX_METRICS]
    figures = "".join(
        f'<div><dt data-name="{escape(name)}">{escape(name)}</dt><dd>{value:.4f}</dd></div>' for name, value in metrics
    )
    bar = "" if run.progress is None else f'<div class="bar"><i style="width:{min(run.progress, 1):.2%}"></i></div>'
    served = ""
    if run.checkpoint_step is not None:
        served = f'<p class="served">Serving the checkpoint of step {run.checkpoint_step:,}.</p>'
    return (
        f'<div class="figures"><span class="phase {escape(run.phase)}">{escape(run.phase)}</span>'
        f'<p class="step">step <b>{run.step:,}</b>{total}</p>{bar}<dl>{figures}</dl>{served}</div>'
        f"{_chart(run.curves)}"
    )


def _overlay(row: dict[str, Any], outputs: OutputSpec, photo: Photo) -> tuple[str, str]:
    contents = io.BytesIO()
    draw_prediction(legible(photo.image), row, outputs, photo.size).save(contents, "JPEG", quality=90, subsampling=0)
    found = summary(row, outputs)[:_MAX_VALUE_CHARACTERS]
    source = f"data:image/jpeg;base64,{base64.b64encode(contents.getvalue()).decode()}"
    lead = "Found" if outputs.threshold is None else f"Above {outputs.threshold:.0%}"
    return f'<img class="overlay" alt="{escape(found)}" src="{source}">', f"{lead}: {found}."


def _format_row(row: dict[str, Any], target_names: list[str]) -> str:
    """Format a row with one value on each line. A regression's values get the names of its targets."""
    predicted = row.get("prediction")
    values = predicted if isinstance(predicted, list) else [predicted]
    if list(row) == ["prediction"] and len(target_names) == len(values):
        row = dict(zip(target_names, values, strict=True))
    return "\n".join(f"{name}: {_format_value(value)[:_MAX_VALUE_CHARACTERS]}" for name, value in row.items())


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _chart(curves: dict[str, list[Point]]) -> str:
    """Draw the loss curves as SVG.

    Positions are in percent of the plot, so that it takes any width while its labels keep their size.
    """
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return ""
    steps, losses = zip(*points, strict=True)
    # The x axis ends at the latest step and not at a tick, so that the curves fill the width.
    last_step = max(1.0, *steps)
    step_ticks = [x for x in round_ticks(0, last_step, intervals=6) if x <= last_step and x == round(x)]
    x_axis = Axis(0, last_step, step_ticks)
    y_axis = Axis.enclosing(min(losses), max(losses))

    def svg_x(x: float) -> str:
        return f"{100 * x_axis.from_low(x):.2f}"

    def svg_y(y: float) -> str:
        return f"{100 * y_axis.from_high(y):.2f}"

    parts = []
    for y in y_axis.ticks:
        parts.append(f'<line class="grid" x2="100%" y1="{svg_y(y)}%" y2="{svg_y(y)}%"/>')
        parts.append(f'<text x="-8" y="{svg_y(y)}%" dy="4" text-anchor="end">{y:.4g}</text>')
    labels = [f'<text x="{svg_x(x)}%" y="100%" dy="18" text-anchor="middle">{x:,.0f}</text>' for x in x_axis.ticks]
    parts.append(f'<g class="steps">{"".join(labels)}</g>')
    for name, curve in curves.items():
        path = " ".join(f"{svg_x(x)},{svg_y(y)}" for x, y in curve)
        line = f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{path}"/></svg>'
        marker = "".join(f'<circle cx="{svg_x(x)}%" cy="{svg_y(y)}%" r="3"/>' for x, y in curve[-1:])
        parts.append(f'<g data-name="{escape(name)}">{line}{marker}</g>')
    return f'<div class="chart"><svg role="img" aria-label="Loss by step">{"".join(parts)}</svg></div>'
