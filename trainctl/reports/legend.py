"""The colour, dashes and marker of each run's curves, and the legend that shows them."""

from html import escape
from typing import NamedTuple

from trainctl.reports.tables import MAX_KEY_COLUMNS, format_overrides
from trainctl.storage.results import REPEATS, RunResult, key_columns, repeat_groups
from trainctl.utils.text import printable

# The first seven are Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#b8a900", "#8a5cf0", "#a0522d")
# A dash pattern, and the outline of the marker at a curve's end, which is all that a curve of one point shows.
_STROKES = (
    ("none", "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0"),
    ("7 4", "m-3.5-3.5h7v7h-7z"),
    ("2 3", "m0-4.5l4.5 8h-9z"),
    ("9 3 2 3", "m0-5l5 5-5 5-5-5z"),
    ("14 4", "m0 4.5l4.5-8h-9z"),
    ("7 3 2 3 2 3", "m-1.5-4.5h3v3h3v3h-3v3h-3v-3h-3v-3h3z"),
)


class CurveStyle(NamedTuple):
    """How one run's curves are drawn."""

    colour: str
    dashes: str
    marker: str  # relative SVG path commands


_GREY = CurveStyle("#999", *_STROKES[0])


def curve_styles(results: list[RunResult]) -> list[CurveStyle]:
    """Choose a style for each of the ranked runs.

    Repeats of one experiment share a colour, and each seed or fold has its own stroke, if that tells all runs apart.
    Otherwise the runs take the colours in the order of their rank, once with each stroke, and the rest are grey.
    """
    groups = repeat_groups(results)
    colours = {}
    for group, colour in zip(groups, _COLOURS, strict=False):
        for result in group.results:
            colours[result.name] = colour
    strokes = dict(zip(sorted({_repeat_label(result) for result in results}), _STROKES, strict=False))
    if len(groups) > 1 and all(result.name in colours and _repeat_label(result) in strokes for result in results):
        styles = [CurveStyle(colours[result.name], *strokes[_repeat_label(result)]) for result in results]
        if len(set(styles)) == len(styles):
            return styles
    distinct = [CurveStyle(colour, *stroke) for stroke in _STROKES for colour in _COLOURS]
    return [distinct[index] if index < len(distinct) else _GREY for index in range(len(results))]


def legend(results: list[RunResult], styles: list[CurveStyle], indices: list[int]) -> str:
    """Return the HTML legend of the runs at `indices`, each with the config values that distinguish it."""
    keys = key_columns(results)
    if len(keys) > MAX_KEY_COLUMNS:
        keys = [key for key in keys if key in REPEATS]
    entries = []
    for index in sorted(indices, key=lambda index: _style_order(styles[index])):
        result = results[index]
        values = format_overrides({key: result.values[key] for key in keys if key in result.values})
        sample = f'<path class="stroke" d="M0 6H38"/><path class="mark" d="M38 6{styles[index].marker}"/>'
        label = f"<b>{escape(printable(result.name))}</b> {escape(printable(values))}"
        entries.append(f'<li class="run r{index}"><svg aria-hidden="true">{sample}</svg><span>{label}</span></li>')
    return f'<ul class="legend" aria-label="Legend">{"".join(entries)}</ul>'


def _repeat_label(result: RunResult) -> str:
    return format_overrides({key: result.values[key] for key in REPEATS if key in result.values})


def _style_order(style: CurveStyle) -> tuple[int, int]:
    return (*_COLOURS, _GREY.colour).index(style.colour), _STROKES.index((style.dashes, style.marker))
