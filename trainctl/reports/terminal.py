"""Tables as text that fits the terminal. A pipe has no width, and gets each row on one line."""

import io
import shutil
import sys
import textwrap
from collections import Counter

import rich.table
from rich.console import Console
from rich.text import Text

from trainctl.reports.comparison import Comparison
from trainctl.reports.tables import ReportTable, failures_table, format_value, means_table, ranking_table
from trainctl.storage.results import RunResult, key_columns, repeat_groups
from trainctl.utils.text import printable

_UNSET = "(unset)"


def output_width() -> int:
    """Return the width of standard output, which is unlimited unless it is a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrap_table(table: ReportTable, width: int) -> str:
    """Format a table within `width`, wrapping the cells of its widest columns if it is too wide."""
    if table.width <= width:
        return str(table)
    wrapped = rich.table.Table(box=None, pad_edge=False, header_style=None)
    for name in table.header:
        wrapped.add_column(Text(printable(name)), overflow="fold")
    for row in table.rows:
        wrapped.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=width, height=1, color_system=None).print(wrapped)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def comparison_text(comparison: Comparison, width: int) -> str:
    """Format a comparison's tables and failures within `width`."""
    tables = comparison.tables()
    if any(table.width > width for table in tables):
        tables = narrow_tables(comparison.results, "run", comparison.metric_columns(), width)
    if failures := failures_table(comparison.results):
        tables.append(failures)
    remarks = (textwrap.fill(remark, width) for remark in comparison.remarks())
    return "\n\n".join([*(wrap_table(table, width) for table in tables), *remarks])


def narrow_tables(results: list[RunResult], label: str, latest: list[str], width: int) -> list[ReportTable]:
    """Build the ranking and the means so that they fit `width`, if possible.

    The ranking drops the columns of the `latest` metrics first. If it is still too wide, its config keys move to a
    table of their own.
    """
    keys = key_columns(results)
    separate_keys = ranking_table(results, label, keys).width > width
    for count in range(len(latest), -1, -1):
        ranking = ranking_table(results, label, [] if separate_keys else keys, latest[:count])
        if ranking.width <= width:
            break
    tables = [ranking]
    if separate_keys and keys:
        tables.append(_keys_table(results, label))
    if groups := repeat_groups(results):
        tables.append(means_table(groups, by_run=means_table(groups).width > width))
    return tables


def _keys_table(results: list[RunResult], label: str) -> ReportTable:
    """Build a table that gives the values of most runs once, and for each run only those that differ from them."""
    keys = key_columns(results)
    cells = [{key: format_value(result.values.get(key, _UNSET)) for key in keys} for result in results]
    majority = dict.fromkeys(keys, _UNSET)
    for key in keys:
        value, count = Counter(row[key] for row in cells).most_common(1)[0]
        if count > len(results) / 2:
            majority[key] = value
    rows = []
    if shared := " ".join(f"{key}={value}" for key, value in majority.items() if value != _UNSET):
        rows.append(["(most)", shared])
    for result, row in zip(results, cells, strict=True):
        rows.append([result.name, " ".join(f"{key}={row[key]}" for key in keys if row[key] != majority[key])])
    return ReportTable([label, "keys"], rows)
