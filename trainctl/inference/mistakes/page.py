"""The report as one HTML page, with no script and nothing to fetch. All text from a run is escaped here."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from trainctl.inference.mistakes.calibration_plot import calibration_plot
from trainctl.inference.mistakes.collector import MAX_MATRIX_CLASSES, Card, Cell, SplitSummary
from trainctl.inference.mistakes.tallies import ClassRow, Estimate
from trainctl.utils.text import plural, printable

_MAX_MISTAKES = 100
_MAX_METRICS = 12
_MAX_CHARACTERS = 800
_MAX_ITEMS = 20

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
{splits}
</body>
</html>
"""


def report_page(title: str, summaries: Mapping[str, SplitSummary], metrics: Mapping[str, float]) -> str:
    """Render the summary of each split, under its metrics."""
    parts: list[str] = []
    for number, (split, summary) in enumerate(summaries.items()):
        own = {name.partition("/")[2]: value for name, value in metrics.items() if name.startswith(f"{split}/")}
        parts.append(f"<h2>{_text(split)}: {plural(summary.samples, 'sample')}</h2>")
        parts.append(_definitions(list(own.items())[:_MAX_METRICS], "metrics"))
        parts += _sections(summary, f"s{number}")
    style = Path(__file__).with_suffix(".css").read_text()
    return _PAGE.format(title=_text(title), style=style, splits="\n".join(parts))


def _sections(summary: SplitSummary, prefix: str) -> Iterator[str]:
    if rows := summary.class_rows():
        yield "<h3>Scores by class</h3><p>Each score is followed by its 95% confidence interval.</p>"
        yield _class_table(rows)
    if summary.confusions:
        yield from _confusions(summary, prefix)
    if bins := summary.calibration.bins():
        yield "<h3>Calibration</h3><p>A model that is as often right as it is confident lies on the diagonal. "
        yield f"The expected calibration error is {summary.calibration.expected_error():.3f}.</p>"
        yield calibration_plot(bins)
    yield "<h3>The worst samples</h3><p>By their loss. A confident mistake is often a wrong label.</p>"
    yield _cards(summary.worst(), "worst")


def _class_table(rows: list[ClassRow]) -> str:
    def cell(value: Any) -> str:
        if not isinstance(value, Estimate):
            return "-" if value is None else _text(value)
        if value.interval is None:
            return f"{value.value:.3f}"
        low, high = value.interval
        if 0 <= value.value <= 1:
            low, high = max(low, 0), min(high, 1)
        return f"{value.value:.3f} <small>{low:.2f}&ndash;{high:.2f}</small>"

    body = []
    for row in rows:
        name, *values = row.values()
        body.append(f"<th>{_text(name)}</th>" + "".join(f"<td>{cell(value)}</td>" for value in values))
    return _table("classes", map(_text, rows[0]), body)


def _confusions(summary: SplitSummary, prefix: str) -> Iterator[str]:
    """Yield the matrix or, for many classes, the commonest mistakes. Each count links to its samples."""
    counts = summary.confusions
    seen = {name for cell in counts for name in cell}
    classes = [name for name in summary.classes if name in seen]
    has_matrix = len(classes) <= MAX_MATRIX_CLASSES
    mistakes = [cell for cell, _ in counts.most_common() if cell[0] != cell[1]][:_MAX_MISTAKES]
    anchors = {cell: f"{prefix}-cell{number}" for number, cell in enumerate(counts if has_matrix else mistakes)}
    if has_matrix:
        yield "<h3>Confusion matrix</h3>"
        yield "<p>A row is the label, and a column the prediction. Click a count to see its samples.</p>"
        yield _matrix(classes, counts, anchors)
    else:
        yield "<h3>The commonest mistakes</h3><p>Click a count to see its samples.</p>"
        body = (
            f'<th>{_text(cell[0])}</th><th>{_text(cell[1])}</th><td><a href="#{anchor}">{counts[cell]:,}</a></td>'
            for cell, anchor in anchors.items()
        )
        yield _table("mistakes", ["label", "prediction", "samples"], body)
    for (label, prediction), anchor in anchors.items():
        cards = summary.worst((label, prediction))
        total = counts[label, prediction]
        amount = plural(total, "sample") if len(cards) == total else f"the {len(cards)} worst of {total:,} samples"
        heading = f"Labelled {_text(label)}, predicted {_text(prediction)}: {amount}"
        yield f'<section class="cell" id="{anchor}"><h4>{heading}</h4>{_cards(cards)}</section>'


def _matrix(classes: list[str], counts: Counter[Cell], anchors: Mapping[Cell, str]) -> str:
    body = []
    for label in classes:
        total = sum(counts[label, prediction] for prediction in classes)
        cells = [f"<th>{_text(label)}</th>"]
        for prediction in classes:
            link = ""
            if count := counts[label, prediction]:
                kind = "right" if label == prediction else "wrong"
                shade = f"--share:{0.1 + 0.7 * count / total:.0%}"
                link = f'<a class="{kind}" style="{shade}" href="#{anchors[label, prediction]}">{count:,}</a>'
            cells.append(f"<td>{link}</td>")
        body.append("".join(cells))
    return _table("matrix", ["", *(f"<span>{_text(name)}</span>" for name in classes)], body)


def _cards(cards: list[Card], kind: str = "") -> str:
    return f'<div class="cards {kind}">{"".join(map(_card, cards))}</div>'


def _card(card: Card) -> str:
    figures = "".join(
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        f"<figcaption>{caption}</figcaption></figure>"
        for caption, jpeg in card.pictures.items()
    )
    entries = [(name, value) for name, value in card.row.items() if value is not None]
    # A sample that is named by a number, a path or a line is shown as the model read it.
    is_named_by_text = "text" in card.row or card.is_text
    if card.text and not is_named_by_text:
        entries.insert(1, ("text", card.text))
    return f'<article class="card"><div class="pictures">{figures}</div>{_definitions(entries)}</article>'


def _definitions(entries: Iterable[tuple[str, Any]], kind: str = "") -> str:
    items = (f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in entries)
    if kind:
        return f'<dl class="{kind}">{"".join(f"<div>{item}</div>" for item in items)}</dl>'
    return f"<dl>{''.join(items)}</dl>"


def _table(kind: str, header: Iterable[str], body: Iterable[str]) -> str:
    """Render a table from cells and rows that are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    rows = "\n".join(f"<tr>{row}</tr>" for row in body)
    return f'<div class="table"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'


def _text(value: Any) -> str:
    """Return a value as HTML that is only text, cut to a length that a card can show."""
    if isinstance(value, list):
        more = ["..."] if len(value) > _MAX_ITEMS else []
        return ", ".join([*map(_text, value[:_MAX_ITEMS]), *more]) or "none"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:_MAX_CHARACTERS]}..."
    return escape("\n".join(map(printable, text.splitlines())))
