"""Tables as text that fits the terminal. A pipe has no width, and gets each row on one line."""

import io
import shutil
import sys
from collections import Counter

import rich.table
from rich.console import Console
from rich.text import Text

from trainctl.reports.comparison import Comparison
from trainctl.reports.results import Result, columns_of, means
from trainctl.reports.tables import Table, failures_table, means_table, ranking_table, shown
from trainctl.utils.text import printable

_UNSET = "(unset)"


def output_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def fitted(table: Table, width: int) -> str:
    """Where the table is too wide, the cells of its widest columns go on in further lines."""
    if table.width <= width:
        return str(table)
    folded = rich.table.Table(box=None, pad_edge=False, header_style=None)
    for name in table.header:
        folded.add_column(Text(printable(name)), overflow="fold")
    for row in table.rows:
        folded.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=width, height=1, color_system=None).print(folded)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def comparison_text(comparison: Comparison, width: int) -> str:
    tables = comparison.tables()
    if any(table.width > width for table in tables):
        tables = narrow_tables(comparison.results, "run", comparison.latest(), width)
    if failures := failures_table(comparison.results):
        tables.append(failures)
    return "\n\n".join(fitted(table, width) for table in tables)


def narrow_tables(results: list[Result], label: str, latest: list[str], width: int) -> list[Table]:
    """The ranking gives up its `latest` scores first, and then its keys, which get a table of their own."""
    keys = columns_of(results)
    apart = ranking_table(results, label, keys).width > width
    for count in range(len(latest), -1, -1):
        ranking = ranking_table(results, label, [] if apart else keys, latest[:count])
        if ranking.width <= width:
            break
    tables = [ranking]
    if apart and keys:
        tables.append(_keys_table(results, label))
    if groups := means(results):
        tables.append(means_table(groups, by_run=means_table(groups).width > width))
    return tables


def _keys_table(results: list[Result], label: str) -> Table:
    """The value that most runs share is given once, and each run lists only where it departs from those."""
    keys = columns_of(results)
    cells = [{key: shown(each.values.get(key, _UNSET)) for key in keys} for each in results]
    usual = dict.fromkeys(keys, _UNSET)
    for key in keys:
        value, count = Counter(row[key] for row in cells).most_common(1)[0]
        if count > len(results) / 2:
            usual[key] = value
    rows = []
    if shared := " ".join(f"{key}={value}" for key, value in usual.items() if value != _UNSET):
        rows.append(["(most)", shared])
    for result, row in zip(results, cells, strict=True):
        rows.append([result.name, " ".join(f"{key}={row[key]}" for key in keys if row[key] != usual[key])])
    return Table([label, "keys"], rows)
