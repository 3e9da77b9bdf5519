"""From a row of a table to a model's input."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainctl.core.preprocessor import CellField, InputField, Preprocessor
from trainctl.data.io.tables import TABLE_SUFFIXES, normalize_name
from trainctl.data.tabular.cells import AmbiguousCell, BadCell, Gaps, Notation, category_key, find_notations, to_value
from trainctl.data.tabular.features import UNSEEN, Feature
from trainctl.data.tabular.layout import FileOptions, OpenTable, adopt_names, open_table, require_columns
from trainctl.data.tabular.numbers import unit_of
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

EncodedRow = tuple[list[float], list[int]]
"""The value of each number and date, and the index of each category within its column."""

_LOOKAHEAD_ROWS = 10_000  # that show how a table to predict on writes its numbers and dates
_MAX_CHOICES = 500  # in a list of the form
_OUTPUT_COLUMNS = ("input", "prediction", "confidence", "label", "split", "loss")


class RowPreprocessor(Preprocessor):
    """Scales a row's numbers and dates, and looks up its categories.

    The model gets `numbers`, float32 of shape (batch, numbers), and `categories`, int64 of shape (batch, categorical
    columns), as far as the table has each. The categories of all columns are numbered through: each column has first
    one index for whatever was not learned, and then one for each learned category.

    Args:
        settings: The `preprocessing` of the data's description, with `features`, `gaps` and `table`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.features = [Feature.from_plain(stored) for stored in settings["features"]]
        self.numeric = [feature for feature in self.features if feature.kind != "category"]
        self.categorical = [feature for feature in self.features if feature.kind == "category"]
        self.gaps = Gaps(settings["gaps"])
        self._table = settings["table"]
        self._indices = {
            feature.name: {category_key(text, self.gaps): index for index, text in enumerate(feature.categories, 1)}
            for feature in self.categorical
        }
        sizes = [len(feature.categories) + 1 for feature in self.categorical]
        self.offsets = list(accumulate(sizes, initial=0))[:-1]
        self._warned: set[str] = set()
        cells = tuple(map(_cell_field, self.features))
        self.fields = (InputField("row", "row", TABLE_SUFFIXES, cells=cells),)

    def encode(self, row: Mapping[Any, Any], notations: Mapping[str, Notation] | None = None) -> EncodedRow:
        """Read one row.

        Args:
            row: A value for each column, by name: text as in a table, a number, a date, or None for a gap.
            notations: How the row's table writes each column, if not as the training table did.
        """
        cells = self._by_feature(row)
        values = [self._value(feature, cells[feature.name], notations or {}) for feature in self.numeric]
        return values, [self._category(feature, _as_text(cells[feature.name])) for feature in self.categorical]

    def index_of(self, name: str, key: str) -> int:
        """Return a category's index within the column `name`."""
        return self._indices[name].get(key, UNSEEN)

    def collate(self, samples: Sequence[EncodedRow]) -> dict[str, torch.Tensor]:
        values = np.array([values for values, _ in samples], dtype=np.float64)
        indices = np.array([indices for _, indices in samples], dtype=np.int64)
        return self.to_tensors(values, indices)

    def to_tensors(self, values: np.ndarray, indices: np.ndarray) -> dict[str, torch.Tensor]:
        """Make the model's inputs from arrays with a column for each of `numeric` and of `categorical`."""
        inputs = {}
        if self.numeric:
            scaled = [feature.scale(column) for feature, column in zip(self.numeric, values.T, strict=True)]
            inputs["numbers"] = torch.from_numpy(np.concatenate(scaled, 1))
        if self.categorical:
            inputs["categories"] = torch.from_numpy(indices + np.array(self.offsets))
        return inputs

    def example(self, count: int, length: int = 8) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng(count)
        samples = []
        for _ in range(count):
            values = [rng.normal(feature.centre, feature.spread) for feature in self.numeric]
            samples.append((values, [int(rng.integers(len(feature.categories) + 1)) for feature in self.categorical]))
        return self.collate(samples)

    def decode(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        cells = {}
        numbers = iter(inputs["numbers"][0].tolist() if self.numeric else ())
        for feature in self.numeric:
            cells[feature.name] = feature.unscale(list(islice(numbers, feature.width)))
        indices = inputs["categories"][0].tolist() if self.categorical else []
        for feature, index, offset in zip(self.categorical, indices, self.offsets, strict=True):
            cells[feature.name] = ["(other)", *feature.categories][index - offset]
        return {"text": "; ".join(f"{feature.name}: {cells[feature.name] or '?'}" for feature in self.features)}

    def column_keys(self) -> list[str]:
        return []

    def read_table(self, path: Path, options: Mapping[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        file_options = FileOptions(options.get("header"), options.get("encoding"), options.get("delimiter"))
        table = open_like_training(path, self._table, file_options, self.gaps)
        positions = require_columns(table, [feature.name for feature in self.features])
        identifier = self._table["identifier"]
        identifier_at = None if identifier is None else table.find(identifier)
        ahead = list(islice(table.rows, _LOOKAHEAD_ROWS))
        distinct = {name: {cells[position] for _, cells in ahead} for name, position in positions.items()}
        notations = table_notations(table, distinct, self.features, Notation())
        has_warned = False
        for row, cells in chain(ahead, table.rows):
            shown = identified(row.place, identifier, None if identifier_at is None else cells[identifier_at])
            values = {name: cells[position] for name, position in positions.items()}
            if not has_warned and not any(values.values()):
                log.warning(f"{row.place} has none of the model's inputs, so its prediction says nothing about it.")
                has_warned = True
            yield row.place, shown, {"row": values, "notations": notations}

    def _by_feature(self, row: Mapping[Any, Any]) -> Mapping[str, Any]:
        """Return the row's values under the names that its columns had in training."""
        if all(feature.name in row for feature in self.features):
            return row
        similar = {normalize_name(str(name)): name for name in row}
        names = {
            feature.name: feature.name if feature.name in row else similar.get(normalize_name(feature.name))
            for feature in self.features
        }
        if missing := [f"'{name}'" for name, found in names.items() if found is None]:
            raise InputError(f"The row lacks columns that the model takes: {abridge(missing)}. For a gap, give None.")
        return {name: row[found] for name, found in names.items()}

    def _value(self, feature: Feature, cell: Any, notations: Mapping[str, Notation]) -> float:
        if feature.kind == "number" and isinstance(cell, Real) and abs(float(cell)) < 1e38:
            return float(cell)
        text = _as_text(cell)
        try:
            return read_cell(text, feature, notations.get(feature.name, feature.notation), self.gaps)
        except BadCell as error:
            example = "2024-12-31" if feature.kind == "date" else "1234 or 1.2340"
            advice = f" Write it as in {example}." if isinstance(error, AmbiguousCell) else ""
            raise InputError(f"'{text[:40]}' in the column '{feature.name}' {error}.{advice}") from None

    def _category(self, feature: Feature, text: str) -> int:
        index = self.index_of(feature.name, category_key(text, self.gaps))
        if index == UNSEEN and feature.name not in self._warned:
            self._warned.add(feature.name)
            log.warning(
                f"The column '{feature.name}' has categories that the model has not learned, such as {text[:40]!r}. "
                "It takes them all as one unknown category."
            )
        return index


def read_cell(text: str, feature: Feature, notation: Notation, gaps: Gaps) -> float:
    """Return the value of a number or a date. Raise `BadCell` if it has none, or has another unit than its column."""
    value = to_value(text, feature.kind, notation, gaps)
    unit = unit_of(text)
    # Any currency may be that of a column without a sign, but 12% could be its 12 or its 0.12.
    if unit and unit != feature.unit and (feature.unit or unit == "%"):
        raise BadCell(f"has the sign {unit}, but the column has {feature.unit or 'none'}")
    return value


def open_like_training(path: Path, training: Mapping[str, Any], options: FileOptions, gaps: Gaps) -> OpenTable:
    """Open a further table, given the `table` of the preprocessing, which describes the one that was trained on."""
    names = training["names"]
    expected = [name for name in names if not name.isdecimal()]  # a position would match a cell of data
    table = open_table(path, expected, options, gaps)
    is_named = table.has_header and any(table.find(name) is not None for name in expected)
    if not is_named and (options.header is False or not training["has_header"]):
        adopt_names(table, names, training["labels"])
    return table


def table_notations(
    table: OpenTable, cells: Mapping[str, Any], features: Sequence[Feature], given: Notation
) -> dict[str, Notation]:
    """Work out how a table writes these features, from the distinct `cells` of each and else from their training."""
    kinds = {feature.name: feature.kind for feature in features}
    fallbacks = {feature.name: feature.notation for feature in features}
    if not table.is_delimited:  # JSON and Parquet have numbers of their own, whose mark is a point
        fallbacks |= {feature.name: Notation(".") for feature in features if feature.kind == "number"}
    return find_notations(cells, kinds, given, fallbacks)


def identified(place: str, identifier: str | None, value: str | None) -> dict[str, Any]:
    """Return the columns that name a row in the output: its place, and its identifier if the table has one."""
    if identifier is None or value is None:
        return {"input": place}
    is_usable = identifier not in _OUTPUT_COLUMNS and not identifier.isdecimal()
    return {"input": place, identifier if is_usable else "id": value}


def _as_text(cell: Any) -> str:
    """Write a value from Python as a table would have it. The missing values of NumPy and pandas are gaps."""
    if isinstance(cell, str):
        return cell.strip()
    is_nan = isinstance(cell, Real) and math.isnan(cell)
    return "" if cell is None or is_nan or str(cell) in ("<NA>", "NaT") else str(cell)


def _cell_field(feature: Feature) -> CellField:
    label = f"Column {feature.name}" if feature.name.isdecimal() else feature.name
    if feature.kind == "category":
        return CellField(feature.name, label, choices=tuple(sorted(filter(None, feature.categories[:_MAX_CHOICES]))))
    return CellField(feature.name, label, example=feature.show(feature.centre))
