"""A comparison as one HTML page, with no script and nothing to fetch."""

from html import escape

from trainctl.reports.comparison import Comparison
from trainctl.reports.curves import Line, chart, read_curves
from trainctl.reports.legend import legend, pens_for
from trainctl.reports.results import ENDED, metrics_of
from trainctl.reports.tables import Table, failures_table
from trainctl.reports.verdict import verdict
from trainctl.utils.text import printable

MOST_CURVES, MOST_CHARTS = 100, 24

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { margin: 2rem auto; padding: 0 1rem; max-width: 78rem; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.1rem; }
.verdict { font-size: 1.1rem; font-weight: 600; overflow-wrap: anywhere; }
.failures td:last-child { white-space: normal; overflow-wrap: anywhere; min-width: 10rem; }
.legend { display: grid; gap: .1rem 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }
.legend { padding: 0; margin-bottom: 1.5rem; font-size: .85rem; }
.legend li { display: flex; align-items: baseline; gap: .5rem; overflow-wrap: anywhere; }
.legend svg { flex: none; width: 44px; height: 12px; }
.table { overflow: auto; max-height: 60vh; margin-bottom: 1.5rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #8884; }
th { position: sticky; top: 0; background: Canvas; }
tbody tr:hover { background: #8882; }
.run { --colour: #999; }
tr.run td:first-child { border-left: .5rem solid var(--colour); }
main { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
figure { margin: 0; }
figcaption { font-weight: 600; }
text { fill: currentColor; font-size: 12px; opacity: .75; }
line { stroke: #8884; }
polyline, .stroke { fill: none; stroke: var(--colour); stroke-dasharray: var(--dashes); stroke-width: 1.75; }
polyline { stroke-linejoin: round; }
.mark { fill: var(--colour); }
body:has(.run:hover) g.run { opacity: .15; }
"""

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<p class="verdict">{verdict}</p>
{tables}
{failures}
<h2>Curves</h2>
<p>{note}</p>
{legend}
<main>
{charts}
</main>
</body>
</html>
"""


def page(comparison: Comparison) -> str:
    results, drawn = comparison.results, comparison.results[:MOST_CURVES]
    pens, monitored = pens_for(drawn), metrics_of(results)
    lines: dict[str, list[Line]] = {}
    places = []  # of the runs that have a curve
    for place, result in enumerate(drawn):
        curves = read_curves(result.folder, result.status in ENDED) if result.folder.exists() else {}
        # The test split is scored once.
        curves = {metric: points for metric, points in curves.items() if not metric.startswith("test")}
        for metric, points in curves.items():
            lines.setdefault(metric, []).append(Line(printable(result.name), f"run r{place}", pens[place].mark, points))
        if curves:
            places.append(place)
    charts = [
        f"<figure><figcaption>{escape(metric)}</figcaption>{chart(metric, lines[metric])}</figure>"
        for metric in sorted(lines, key=lambda metric: _precedence(metric, monitored))
    ]
    rules = []
    for place, pen in enumerate(pens):
        rules.append(f".r{place} {{ --colour: {pen.colour}; --dashes: {pen.dashes}; }}")
        rules.append(f"body:has(.r{place}:hover) g.r{place} {{ opacity: 1; }}")
    failures = failures_table(results)
    return _PAGE.format(
        title="1 run" if len(results) == 1 else f"{len(results)} runs compared",
        style=_STYLE + "\n".join(rules),
        verdict=escape(printable(verdict(results))),
        tables="\n".join(_table(table, coloured=not at) for at, table in enumerate(comparison.tables())),
        failures=f'<section class="failures"><h2>Failures</h2>{_table(failures)}</section>' if failures else "",
        note=_note(len(results), len(charts)),
        legend=legend(drawn, pens, places),
        charts="\n".join(charts[:MOST_CHARTS]),
    )


def _note(runs: int, charts: int) -> str:
    if not charts:
        return "No run has a metrics.csv to draw."
    notes = ["Point at a row, a curve or its entry in the legend to pick out that run."]
    if runs > MOST_CURVES:
        notes.append(f"The best {MOST_CURVES} runs are drawn.")
    if charts > MOST_CHARTS:
        notes.append(f"The first {MOST_CHARTS} of {charts} metrics are drawn.")
    return " ".join(notes)


def _precedence(metric: str, monitored: list[str]) -> tuple[int, bool]:
    """Scores come before what monitors log, which could otherwise use up the charts."""
    return [*monitored, metric].index(metric), not metric.startswith(("train/", "val"))


def _table(table: Table, coloured: bool = False) -> str:
    def cells(tag: str, row: list[str]) -> str:
        return "".join(f"<{tag}>{escape(printable(cell))}</{tag}>" for cell in row)

    rows = (
        f'<tr class="run r{place}">{cells("td", row)}</tr>' if coloured else f"<tr>{cells('td', row)}</tr>"
        for place, row in enumerate(table.rows)
    )
    head = f"<thead><tr>{cells('th', table.header)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>\n' + "\n".join(rows) + "\n</tbody></table></div>"
