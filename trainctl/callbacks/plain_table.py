"""A table as plain lines, the same on a terminal and in `train.log`."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def plain_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    """Format a table. The first `text_columns` are aligned left, and the numbers after them right."""
    columns = [Column(name, justify="left" if index < text_columns else "right") for index, name in enumerate(header)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
