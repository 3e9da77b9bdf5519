"""How each run's curves are drawn, and the legend that says so."""

from html import escape
from typing import NamedTuple

from trainctl.reports.results import REPEATS, Result, columns_of, means
from trainctl.reports.tables import MOST_KEY_COLUMNS, assignments
from trainctl.utils.text import printable

# The first seven are Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#b8a900", "#8a5cf0", "#a0522d")
# A dash pattern, and the outline of the mark at a curve's end, which is all that a curve of one point shows.
_STROKES = (
    ("none", "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0"),
    ("7 4", "m-3.5-3.5h7v7h-7z"),
    ("2 3", "m0-4.5l4.5 8h-9z"),
    ("9 3 2 3", "m0-5l5 5-5 5-5-5z"),
    ("14 4", "m0 4.5l4.5-8h-9z"),
    ("7 3 2 3 2 3", "m-1.5-4.5h3v3h3v3h-3v3h-3v-3h-3v-3h3z"),
)


class Pen(NamedTuple):
    colour: str
    dashes: str
    mark: str  # relative SVG path commands


_GREY = Pen("#999", *_STROKES[0])


def pens_for(results: list[Result]) -> list[Pen]:
    """Repeats of one experiment share a colour, and each seed or fold has its stroke, if that tells all runs apart.

    Otherwise the runs take the colours in the order of their rank, once with each stroke. The rest are grey.
    """
    groups = means(results)
    colours = {each.name: colour for group, colour in zip(groups, _COLOURS, strict=False) for each in group.results}
    strokes = dict(zip(sorted({_repeat(each) for each in results}), _STROKES, strict=False))
    if len(groups) > 1 and all(each.name in colours and _repeat(each) in strokes for each in results):
        pens = [Pen(colours[each.name], *strokes[_repeat(each)]) for each in results]
        if len(set(pens)) == len(pens):
            return pens
    distinct = [Pen(colour, *stroke) for stroke in _STROKES for colour in _COLOURS]
    return [distinct[place] if place < len(distinct) else _GREY for place in range(len(results))]


def legend(results: list[Result], pens: list[Pen], places: list[int]) -> str:
    """An entry for each of the runs at `places`, with the keys that tell it from the others."""
    keys = columns_of(results)
    if len(keys) > MOST_KEY_COLUMNS:
        keys = [key for key in keys if key in REPEATS]
    entries = []
    for place in sorted(places, key=lambda place: _order(pens[place])):
        result = results[place]
        values = assignments({key: result.values[key] for key in keys if key in result.values})
        sample = f'<path class="stroke" d="M0 6H38"/><path class="mark" d="M38 6{pens[place].mark}"/>'
        label = f"<b>{escape(printable(result.name))}</b> {escape(printable(values))}"
        entries.append(f'<li class="run r{place}"><svg aria-hidden="true">{sample}</svg><span>{label}</span></li>')
    return f'<ul class="legend" aria-label="Legend">{"".join(entries)}</ul>'


def _repeat(result: Result) -> str:
    return assignments({key: result.values[key] for key in REPEATS if key in result.values})


def _order(pen: Pen) -> tuple[int, int]:
    return (*_COLOURS, _GREY.colour).index(pen.colour), _STROKES.index((pen.dashes, pen.mark))
