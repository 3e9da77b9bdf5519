"""Conversion of a table's cells to a sample's text, which may be a pair of texts."""

from collections.abc import Callable, Mapping
from typing import Any

from trainctl.data.io.tables import Cell, Column
from trainctl.data.labelled.samples import RawLabel
from trainctl.data.text.tokenizer import join_pair
from trainctl.utils.errors import InputError

SECOND = "text:1"
"""The key of a pair's second column. The first has the key `text`."""


def spread_columns(columns: Mapping[str, Any]) -> dict[str, Column]:
    """Return `columns` with a separate key for each column of a text pair."""
    spread = dict(columns)
    text_columns = spread.get("text")
    if isinstance(text_columns, list | tuple):
        if len(text_columns) not in (1, 2):
            raise InputError(f"'data.text_column' names one column, or the two of a pair, but not {len(text_columns)}.")
        spread |= dict(zip(("text", SECOND), text_columns, strict=False))
    return spread


class TextCells:
    """A reader of one split's texts, row by row, that also detects text pairs and per-token labels."""

    def __init__(self) -> None:
        self._rows = 0
        self._pair_rows = 0  # rows with a pair, or with a list of two texts
        self._tagged_rows = 0  # rows with a list of tokens, and a label for each

    def read(self, cells: Mapping[str, Cell], label: RawLabel, place: Callable[[], str]) -> str:
        """Return one row's text. A list of two texts is joined as a pair, and a longer list, of words, by spaces.

        Args:
            cells: The row's cells.
            label: The row's label.
            place: A function that returns the row's location, for an error message.
        """
        text = cells["text"]
        self._rows += 1
        if isinstance(text, str) and SECOND not in cells:
            if isinstance(label, tuple) and len(label) == len(text.split()):
                self._tagged_rows += 1
            return text
        parts = [text, cells[SECOND]] if SECOND in cells else [text]
        if any(isinstance(part, bytes) for part in parts):
            raise InputError(f"{place()}: the text column holds bytes, not text.")
        if isinstance(text, list) and isinstance(label, tuple) and len(text) == len(label):
            self._tagged_rows += 1
        # A list of two is a pair only if every earlier row was one. Otherwise it is a text of two words.
        if len(parts) == 1 and isinstance(text, list) and len(text) == 2 and self._pair_rows == self._rows - 1:
            parts = list(text)
        texts = [part if isinstance(part, str) else " ".join(map(str, part)) for part in parts]
        if len(texts) == 1:
            return texts[0]
        self._pair_rows += 1
        return join_pair(*texts)

    def finish(self, source: object, label_columns: int) -> bool:
        """Return whether the texts are pairs. Refuse a split that has a label for each token."""
        if label_columns == 1 and self._rows > 1 and self._tagged_rows > 0.9 * self._rows:
            raise InputError(
                f"{source} has a label for each token, as for named entities. No bundled task tags tokens. "
                "Write a task and a data module for it, as docs/guides/extending.md shows."
            )
        return 0 < self._pair_rows == self._rows
