"""Tables as aligned lines of plain text."""

from collections.abc import Sequence

from rich.cells import cell_len


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Format rows as lines. The first `text_columns` are aligned left, and the numbers after them right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < text_columns else gap + cell

    return ["  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]
