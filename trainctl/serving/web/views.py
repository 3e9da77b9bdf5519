"""The parts of the page that are HTML. Every name and value from a run is escaped here."""

import math
from html import escape
from typing import Any

from trainctl.core.outputs import OutputSpec
from trainctl.serving.messages import Point, Status
from trainctl.utils.errors import RunError

WAITING = "Waiting for the model."
_MOST_SCORES = 5
_MOST_SHOWN = 2000  # characters of one value


def heading(name: str, model: str) -> str:
    return f'<header class="top"><h1>{escape(name)}</h1><span>{escape(model)}</span></header>'


def weights(first: int, last: int | None = None) -> str:
    return f"Weights of step {first:,}." if last in (None, first) else f"Weights of steps {first:,} to {last:,}."


def prediction(row: dict[str, Any], outputs: OutputSpec) -> tuple[dict[str, float] | str, str]:
    """What the answer's box shows, and a remark on it."""
    if outputs.kind == "values":
        targets, values = outputs.names or [], row.get("prediction")
        values = values if isinstance(values, list) else [values]
        if list(row) == ["prediction"] and len(targets) == len(values):
            row = dict(zip(targets, values, strict=True))
        return "\n".join(f"{name}: {_shown(value)[:_MOST_SHOWN]}" for name, value in row.items()), ""
    if outputs.kind == "labels":
        pairs = list(zip(row["prediction"], row["confidence"], strict=True))
    else:
        suffixes = [name.removeprefix("prediction") for name in row if name.startswith("prediction")]
        pairs = [(row[f"prediction{suffix}"], row.get(f"confidence{suffix}")) for suffix in suffixes]
    if not all(isinstance(chance, float) and math.isfinite(chance) for _, chance in pairs):
        raise RunError("The model gives no finite confidence for this input.")
    remark = ""
    if outputs.threshold is not None:
        above = ", ".join(str(name) for name, chance in pairs if chance > outputs.threshold) or "none"
        remark = f"Above {outputs.threshold:.0%}: {above}."
    return {str(name): chance for name, chance in pairs}, remark


def status(now: Status) -> str:
    total = f"<small> / {now.total_steps:,}</small>" if now.total_steps else ""
    scores = sorted(now.scores.items(), key=lambda each: each[0] != "train/loss")[:_MOST_SCORES]
    figures = "".join(
        f'<div><dt data-name="{escape(name)}">{escape(name)}</dt><dd>{value:.4f}</dd></div>' for name, value in scores
    )
    bar = "" if now.progress is None else f'<div class="bar"><i style="width:{min(now.progress, 1):.2%}"></i></div>'
    served = "" if now.served is None else f'<p class="served">Serving the checkpoint of step {now.served:,}.</p>'
    return (
        f'<div class="figures"><span class="phase {escape(now.phase)}">{escape(now.phase)}</span>'
        f'<p class="step">step <b>{now.step:,}</b>{total}</p>{bar}<dl>{figures}</dl>{served}</div>'
        f"{_chart(now.curves)}"
    )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _chart(curves: dict[str, list[Point]]) -> str:
    """Places are in percent of the plot, so it takes any width while its labels keep their size."""
    points = [point for curve in curves.values() for point in curve]
    if not points:
        return ""
    last = max(1.0, *(x for x, _ in points))
    levels = _ticks(min(y for _, y in points), max(y for _, y in points), 5)

    def across(x: float) -> str:
        return f"{100 * x / last:.2f}"

    def down(y: float) -> str:
        return f"{100 * (levels[-1] - y) / (levels[-1] - levels[0]):.2f}"

    parts = [
        f'<line class="grid" x2="100%" y1="{down(y)}%" y2="{down(y)}%"/>'
        f'<text x="-8" y="{down(y)}%" dy="4" text-anchor="end">{y:.4g}</text>'
        for y in levels
    ]
    steps = [x for x in _ticks(0, last, 6) if x <= last and x == round(x)]
    labels = "".join(f'<text x="{across(x)}%" y="100%" dy="18" text-anchor="middle">{x:,.0f}</text>' for x in steps)
    parts.append(f'<g class="steps">{labels}</g>')
    for name, curve in curves.items():
        places = " ".join(f"{across(x)},{down(y)}" for x, y in curve)
        line = f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline points="{places}"/></svg>'
        dots = "".join(f'<circle cx="{across(x)}%" cy="{down(y)}%" r="3"/>' for x, y in curve[-1:])
        parts.append(f'<g data-name="{escape(name)}">{line}{dots}</g>')
    return f'<div class="chart"><svg role="img" aria-label="Loss by step">{"".join(parts)}</svg></div>'


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers that span `low` to `high`."""
    if high - low <= 1e-6 * max(abs(high), 1e-6):
        low, high = low - max(abs(low), 1e-3) / 10, high + max(abs(high), 1e-3) / 10
    rough = high / most - low / most
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
