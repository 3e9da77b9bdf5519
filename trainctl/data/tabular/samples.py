"""The rows of one table, column by column."""

from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np

from trainctl.data.io.hashing import combine, hash_texts
from trainctl.data.labelled.samples import Coded, Samples
from trainctl.data.tabular.cells import Notation


class RowSamples(Samples):
    """Samples whose input is a row.

    Attributes:
        cells: Every column as it was written, by name.
        numbers: Each input column of numbers or dates, as float64 with NaN for gaps.
        categories: Each input column of categories, by their keys.
        notations: How the table writes each column of `numbers`.
        salt: None if equal inputs are copies of one sample. Otherwise rows are equal by chance, and this tells those of
            different tables apart.
        identity: The same rows with the inputs that they would have if no column were declared.
    """

    def __init__(self, source: Path) -> None:
        super().__init__(source)
        self.cells: dict[str, Coded[str]] = {}
        self.numbers: dict[str, np.ndarray] = {}
        self.categories: dict[str, Categories] = {}
        self.notations: dict[str, Notation] = {}
        self.salt: int | None = None
        self.identity: RowSamples | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        return ("row",)

    def without_inputs(self) -> "RowSamples":
        """Return the same rows and labels, with no columns yet."""
        rows = RowSamples(Path(self.source))
        rows.labels = self.labels
        rows.lines = self.lines
        rows._count = len(self)
        return rows

    @property
    def split_keys(self) -> np.ndarray:
        return self._identifying().input_hashes

    @cached_property
    def hashes(self) -> np.ndarray:
        """A hash of each row's identity and label, and of any input that is no part of that identity."""
        identity = self._identifying()
        others = self.without_inputs()
        known = {*identity.numbers, *identity.categories}
        others.numbers = {name: values for name, values in self.numbers.items() if name not in known}
        others.categories = {name: column for name, column in self.categories.items() if name not in known}
        label_hashes = hash_texts(map(ascii, self.labels.values))[self.labels.codes]
        return combine(identity.input_hashes, label_hashes, *others.value_hashes())

    def counts(self, name: str) -> Counter[str]:
        """Count how often each cell of a column occurs."""
        column = self.cells[name]
        return Counter(dict(zip(column.values, np.bincount(column.codes).tolist(), strict=True)))

    def cell(self, name: str, index: int) -> str:
        """Return one cell as it was written."""
        texts, codes = self._lookup[name]
        return texts[codes[index]]

    def value_hashes(self) -> list[np.ndarray]:
        """Hash the values of each input column. How they were written does not matter."""
        hashes = [np.nan_to_num(values + 0.0, nan=np.inf).view(np.uint64) for values in self.numbers.values()]
        return hashes + [hash_texts(column.keys)[column.codes] for column in self.categories.values()]

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """A hash of each row's inputs. Rows that are equal by chance are numbered, so that each has its own."""
        hashes = combine(*self.value_hashes(), np.zeros(len(self)))
        if self.salt is None:
            return hashes
        hashes = combine(hashes, hash_texts(map(ascii, self.labels.values))[self.labels.codes])
        order = np.argsort(hashes, kind="stable")
        occurrence = np.empty(len(self), dtype=np.int64)
        occurrence[order] = np.arange(len(self)) - np.searchsorted(hashes[order], hashes[order])
        return combine(hashes, occurrence, np.full(len(self), self.salt))

    def repeats_by_chance(self) -> bool:
        """Return whether the columns have so few values that different samples must often have equal rows."""
        twins = float(len(self))  # that a row would have if the columns were independent
        for hashes in self.value_hashes():
            _, counts = np.unique(hashes, return_counts=True)
            twins *= float((counts * (counts - 1.0)).sum()) / max(1, len(self) * (len(self) - 1))
        return twins > 0.1 and len(np.unique(combine(*self.value_hashes()))) < 0.9 * len(self)

    def _identifying(self) -> "RowSamples":
        identity = self.identity
        return identity if identity is not None and (identity.numbers or identity.categories) else self

    @cached_property
    def _lookup(self) -> dict[str, tuple[list[str], np.ndarray]]:
        return {name: (list(column.values), column.codes) for name, column in self.cells.items()}


class Categories:
    """A column of categories, whose different spellings are merged.

    Args:
        cells: The column as it was written.
        keys: The key of each of its distinct cells.

    Attributes:
        keys: The distinct keys.
        spellings: The first spelling of each key. That of a gap is empty.
        codes: Each row's index into `keys`.
    """

    def __init__(self, cells: Coded[str], keys: list[str]) -> None:
        self.spellings: dict[str, str] = {}
        for text, key in zip(cells.values, keys, strict=True):
            self.spellings.setdefault(key, text if key else "")
        self.keys = list(self.spellings)
        code_of = {key: code for code, key in enumerate(self.keys)}
        self.codes = np.array([code_of[key] for key in keys])[cells.codes]

    def counts(self, indices: np.ndarray) -> Counter[str]:
        """Count each key among the rows at `indices`."""
        counts = np.bincount(self.codes[indices], minlength=len(self.keys))
        return Counter(dict(zip(self.keys, counts.tolist(), strict=True)))
