"""From a table's cells to a sample's text, which may be a pair of texts."""

from collections.abc import Callable, Mapping
from typing import Any

from trainctl.data.io.tables import Cell, Column
from trainctl.data.labelled.samples import RawLabel
from trainctl.data.text.tokenizer import join_pair
from trainctl.utils.errors import InputError

SECOND = "text:1"
"""The key of a pair's second column. The first has the key `text`."""


def spread_columns(columns: Mapping[str, Any]) -> dict[str, Column]:
    """Give each column of a pair a key of its own."""
    spread = dict(columns)
    if isinstance(listed := spread.get("text"), list | tuple):
        if len(listed) not in (1, 2):
            raise InputError(f"'data.text_column' names one column, or the two of a pair, but not {len(listed)}.")
        spread |= dict(zip(("text", SECOND), listed, strict=False))
    return spread


class TextCells:
    """Reads a split's texts row by row, and notes what they turn out to be."""

    def __init__(self) -> None:
        self._rows = 0
        self._twos = 0  # rows with a pair, or with a list of two texts
        self._tagged = 0  # rows with a list of tokens, and a label for each

    def read(self, cells: Mapping[str, Cell], label: RawLabel, place: Callable[[], str]) -> str:
        """A list of two texts is joined as a pair, and a longer one, of words, by spaces."""
        text = cells["text"]
        self._rows += 1
        if isinstance(text, str) and SECOND not in cells:
            if isinstance(label, tuple) and len(label) == len(text.split()):
                self._tagged += 1
            return text
        parts = [text, cells[SECOND]] if SECOND in cells else [text]
        if any(isinstance(part, bytes) for part in parts):
            raise InputError(f"{place()}: the text column holds bytes, not text.")
        if isinstance(text, list) and isinstance(label, tuple) and len(text) == len(label):
            self._tagged += 1
        # In a column of words, a text of two is no pair.
        if len(parts) == 1 and isinstance(text, list) and len(text) == 2 and self._twos == self._rows - 1:
            parts = list(text)
        texts = [part if isinstance(part, str) else " ".join(map(str, part)) for part in parts]
        if len(texts) == 1:
            return texts[0]
        self._twos += 1
        return join_pair(*texts)

    def finish(self, source: object, label_columns: int) -> bool:
        """Returns whether the texts are pairs. Refuses a label for each token."""
        if label_columns == 1 and self._rows > 1 and self._tagged > 0.9 * self._rows:
            raise InputError(
                f"{source} has a label for each token, as for named entities. No bundled task tags tokens. "
                "Write a task and a data module for it, as the manual's page on extending shows."
            )
        return 0 < self._twos == self._rows
