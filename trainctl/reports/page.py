"""A comparison as one HTML page, with no script and nothing to fetch."""

from html import escape

from trainctl.reports.comparison import Comparison
from trainctl.reports.curves import Curve, chart, read_curves
from trainctl.reports.legend import curve_styles, legend
from trainctl.reports.tables import (
    MAX_KEY_COLUMNS,
    ReportTable,
    failures_table,
    format_mean,
    format_overrides,
    format_score,
)
from trainctl.storage.results import ENDED, RunResult, has_unrelated_data, monitored_metrics, repeat_groups, winner
from trainctl.utils.text import printable

MAX_CURVES = 100
MAX_CHARTS = 24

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
    """Render a comparison's winner, tables and learning curves as HTML."""
    results = comparison.results
    drawn = results[:MAX_CURVES]
    styles = curve_styles(drawn)
    monitored = monitored_metrics(results)
    curves: dict[str, list[Curve]] = {}
    legend_indices = []  # the runs that have a curve
    for index, result in enumerate(drawn):
        logged = read_curves(result.folder, result.status in ENDED) if result.folder.exists() else {}
        # The test split is evaluated only once, so it has no curve.
        logged = {metric: points for metric, points in logged.items() if not metric.startswith("test")}
        for metric, points in logged.items():
            curve = Curve(printable(result.name), f"run r{index}", styles[index].marker, points)
            curves.setdefault(metric, []).append(curve)
        if logged:
            legend_indices.append(index)
    charts = [
        f"<figure><figcaption>{escape(metric)}</figcaption>{chart(metric, curves[metric])}</figure>"
        for metric in sorted(curves, key=lambda metric: _chart_order(metric, monitored))
    ]
    css_rules = []
    for index, style in enumerate(styles):
        css_rules.append(f".r{index} {{ --colour: {style.colour}; --dashes: {style.dashes}; }}")
        css_rules.append(f"body:has(.r{index}:hover) g.r{index} {{ opacity: 1; }}")
    ranking, *other_tables = comparison.tables()
    failures = failures_table(results)
    return _PAGE.format(
        title="1 run" if len(results) == 1 else f"{len(results)} runs compared",
        style=_STYLE + "\n".join(css_rules),
        verdict=escape(printable(" ".join([_verdict(results), *comparison.remarks()]))),
        tables="\n".join([_html_table(ranking, coloured=True), *map(_html_table, other_tables)]),
        failures=f'<section class="failures"><h2>Failures</h2>{_html_table(failures)}</section>' if failures else "",
        note=_charts_note(len(results), len(charts)),
        legend=legend(drawn, styles, legend_indices),
        charts="\n".join(charts[:MAX_CHARTS]),
    )


def _verdict(results: list[RunResult]) -> str:
    """Return a sentence that names the winner of the ranked `results`, or says why there is none."""
    if len(monitored_metrics(results)) > 1:
        return "No winner: the runs monitor different metrics."
    if has_unrelated_data(results):
        return "No winner."
    best = winner(results)
    if best is None:
        return "No winner: no run has finished with a score."
    if groups := repeat_groups(results):
        top = groups[0]
        name = f"{best.name} and its repeats"
        if 0 < len(top.values) <= MAX_KEY_COLUMNS:
            name = format_overrides(top.values)
        count = f"{len(top.scores)} of {len(top.results)} runs finished"
        return f"Best: {name}, with a mean {best.metric} of {format_mean(top)} ({count}). Its best run is {best.name}."
    keys = f" ({format_overrides(best.values)})" if 0 < len(best.values) <= MAX_KEY_COLUMNS else ""
    tied = [result.name for result in results[1:] if result.status == "finished" and result.best == best.best]
    tie = f" It ties with {', '.join(tied)}." if tied else ""
    return f"Best: {best.name}{keys}, with {best.metric} {format_score(best.best)}.{tie}"


def _charts_note(num_runs: int, num_charts: int) -> str:
    if not num_charts:
        return "No run has a metrics.csv to draw."
    notes = ["Point at a row, a curve or its entry in the legend to pick out that run."]
    if num_runs > MAX_CURVES:
        notes.append(f"The best {MAX_CURVES} runs are drawn.")
    if num_charts > MAX_CHARTS:
        notes.append(f"The first {MAX_CHARTS} of {num_charts} metrics are drawn.")
    return " ".join(notes)


def _chart_order(metric: str, monitored: list[str]) -> tuple[int, bool]:
    """Return a sort key: monitored metrics first, then the other training and validation metrics.

    What monitor callbacks log comes last, since it could otherwise use up the charts.
    """
    return [*monitored, metric].index(metric), not metric.startswith(("train/", "val"))


def _html_table(table: ReportTable, coloured: bool = False) -> str:
    """Render a table. With `coloured`, each row gets the colour of the run with that rank."""

    def cells(tag: str, row: list[str]) -> str:
        return "".join(f"<{tag}>{escape(printable(cell))}</{tag}>" for cell in row)

    rows = []
    for index, row in enumerate(table.rows):
        attributes = f' class="run r{index}"' if coloured else ""
        rows.append(f"<tr{attributes}>{cells('td', row)}</tr>")
    head = f"<thead><tr>{cells('th', table.header)}</tr></thead>"
    return f'<div class="table"><table>{head}<tbody>\n' + "\n".join(rows) + "\n</tbody></table></div>"
