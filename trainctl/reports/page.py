"""A comparison as one HTML page, with no script and nothing to fetch."""

from html import escape

from trainctl.core.text import printable
from trainctl.reports.comparison import Comparison
from trainctl.reports.curves import Line, chart, read_curves
from trainctl.reports.results import ENDED, metrics_of
from trainctl.reports.tables import Table

MOST_CURVES, MOST_CHARTS = 100, 24
# Okabe and Ito's colours, which most colour-blind readers can tell apart. Runs ranked after these are grey.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#b8a900")

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { margin: 2rem auto; padding: 0 1rem; max-width: 78rem; }
h1 { font-size: 1.4rem; }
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
polyline { fill: none; stroke: var(--colour); stroke-width: 1.75; stroke-linejoin: round; }
circle { fill: var(--colour); }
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
{tables}
<p>{note}</p>
<main>
{charts}
</main>
</body>
</html>
"""


def page(comparison: Comparison) -> str:
    results = comparison.results
    monitored, lines = metrics_of(results), dict[str, list[Line]]()
    for place, result in enumerate(results[:MOST_CURVES]):
        curves = read_curves(result.folder, result.status in ENDED) if result.folder.exists() else {}
        for metric, points in curves.items():
            if not metric.startswith("test"):  # it is scored once
                lines.setdefault(metric, []).append(Line(printable(result.name), f"run r{place}", points))
    charts = [
        f"<figure><figcaption>{escape(metric)}</figcaption>{chart(metric, drawn)}</figure>"
        for metric, drawn in sorted(lines.items(), key=lambda item: _precedence(item[0], monitored))
        if drawn
    ]
    notes = ["Point at a row or a curve to pick out that run." if charts else "No run has a metrics.csv to draw."]
    notes += [f"The best {MOST_CURVES} runs are drawn."] * (len(results) > MOST_CURVES)
    notes += [f"The first {MOST_CHARTS} of {len(charts)} metrics are drawn."] * (len(charts) > MOST_CHARTS)
    rules = [f".r{place} {{ --colour: {colour}; }}" for place, colour in enumerate(_COLOURS)]
    rules += [f"body:has(.r{at}:hover) g.r{at} {{ opacity: 1; }}" for at in range(min(len(results), MOST_CURVES))]
    return _PAGE.format(
        title=f"{len(results)} run{'s' * (len(results) > 1)} compared",
        style=_STYLE + "\n".join(rules),
        tables="\n".join(_table(table, legend=not at) for at, table in enumerate(comparison.tables())),
        note=" ".join(notes),
        charts="\n".join(charts[:MOST_CHARTS]),
    )


def _precedence(metric: str, monitored: list[str]) -> tuple[int, bool]:
    """Scores come before what monitors log, which could otherwise use up the charts."""
    return [*monitored, metric].index(metric), not metric.startswith(("train/", "val"))


def _table(table: Table, legend: bool) -> str:
    def cells(tag: str, row: list[str]) -> str:
        return "".join(f"<{tag}>{escape(printable(cell))}</{tag}>" for cell in row)

    rows = (
        f'<tr class="run r{place}">{cells("td", row)}</tr>' if legend else f"<tr>{cells('td', row)}</tr>"
        for place, row in enumerate(table.rows)
    )
    head = f"<thead><tr>{cells('th', table.header)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>\n' + "\n".join(rows) + "\n</tbody></table></div>"
