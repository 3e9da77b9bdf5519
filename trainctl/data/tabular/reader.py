"""Reading the splits of a table job, all with the columns that were chosen in training."""

import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainctl.data.io.numerals import is_plain_number
from trainctl.data.labelled.labels import LabelType
from trainctl.data.tabular.cells import Gaps, Notation
from trainctl.data.tabular.features import Feature
from trainctl.data.tabular.identity import identity_of
from trainctl.data.tabular.layout import OpenTable, open_table, require_columns
from trainctl.data.tabular.numbers import bare
from trainctl.data.tabular.options import FeatureOptions
from trainctl.data.tabular.preprocessor import open_like_training, table_notations
from trainctl.data.tabular.rows import read_rows, read_values, respell_number_labels
from trainctl.data.tabular.samples import RowSamples
from trainctl.data.tabular.selection import select_columns
from trainctl.utils.errors import InputError

_MAX_NUMBERED_CLASSES = 20


class SplitReader:
    """Reads tables into samples. Without `stored` preprocessing, the training table must be read first.

    Args:
        options: The data module's keys.
        label_type: The kind of label.
        stored: The preprocessing of a run that is resumed or evaluated, whose columns are kept.

    Attributes:
        settings: The preprocessing. Unless it was stored, its features have no scale and no categories yet.
    """

    def __init__(self, options: FeatureOptions, label_type: LabelType | None, stored: dict[str, Any] | None) -> None:
        if stored is not None and stored.get("type") != "row":
            raise InputError("The model was not trained on the rows of a table, so it cannot take data=table.")
        self._options = options
        self._label_type = label_type
        self.settings = stored

    def read(self, split: str, path: Path) -> RowSamples | None:
        """Read one split. Return None for a test table without labels."""
        samples = self._read_training(path) if self.settings is None else self._read_further(split, path)
        if samples is None:
            return None
        assert self.settings is not None
        for rows, key in ((samples, "repeats_by_chance"), (samples.identity, "identity_repeats_by_chance")):
            if rows is not None and self.settings["table"][key]:
                rows.salt = 0 if split == "train" else 1
        return samples

    def _read_training(self, path: Path) -> RowSamples:
        options = self._options
        gaps = Gaps(options.gap_markers())
        columns = list(options.label_columns().values())
        expected = options.column_names or [column for column in columns if isinstance(column, str)]
        table = open_table(path, expected, options.file_options(), gaps)
        self._name_columns(table)
        labels = [table.require(column, "data.label_column") for column in columns]
        group = None if options.group_column is None else table.require(options.group_column, "data.group_column")
        samples = read_rows(table, labels, group, gaps, self._label_type)
        if not len(samples):
            raise InputError(f"No row of {path} has a label. Is data.label_column right?")
        if self._label_type is None:
            _refuse_measurements(samples)
        selection = select_columns(table, samples, options, labels_are_numbers=self._label_type == "number")
        samples.identity = identity_of(samples, table, selection.identity, options.notation(), gaps)
        self.settings = {
            "type": "row",
            "features": [feature.to_plain() for feature in selection.features],
            "gaps": options.gap_markers(),
            "table": {
                "names": table.names,
                "has_header": table.has_header,
                "labels": samples.label_columns,
                "identifier": selection.identifier,
                "left_out": selection.left_out,
                "predictors": selection.predictors,
                "repeats_by_chance": samples.repeats_by_chance(),
                "identity": [[feature.name, feature.kind] for feature in selection.identity],
                "identity_repeats_by_chance": samples.identity.repeats_by_chance(),
                "label_notations": [asdict(notation) for notation in selection.label_notations.values()],
            },
        }
        return samples

    def _name_columns(self, table: OpenTable) -> None:
        """Apply `data.column_names`, and refuse two columns of one name."""
        names = self._options.column_names
        if names and len(names) != len(table.names):
            raise InputError(f"'data.column_names' has {len(names)} names, but {table.path} has {len(table.names)}.")
        if names and table.has_header and names != table.names:
            raise InputError(f"'data.column_names' is for a table without a header, but {table.path} has one.")
        table.names = names or table.names
        name, count = Counter(table.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{table.path} has {count} columns named '{name}'. Rename all but one.")

    def _read_further(self, split: str, path: Path) -> RowSamples | None:
        """Read a table whose columns are found by the names that they had in training."""
        assert self.settings is not None
        options = self._options
        training = self.settings["table"]
        gaps = Gaps(self.settings["gaps"])
        features = [Feature.from_plain(stored) for stored in self.settings["features"]]
        table = open_like_training(path, training, options.file_options(), gaps)
        for name, position in require_columns(table, [feature.name for feature in features]).items():
            table.names[position] = name
        identifier_at = table.find(training["identifier"]) if training["identifier"] else None
        if identifier_at is not None:
            table.names[identifier_at] = training["identifier"]

        def as_in_training(column: str | int) -> str | int:
            """A position counts in the training table, since this one may have its columns in another order."""
            is_position = isinstance(column, int) and -len(training["names"]) <= column < len(training["names"])
            return training["names"][column] if is_position else column

        columns = [as_in_training(column) for column in options.label_columns().values()]
        is_test = split.startswith("test")
        if is_test and all(table.find(column) is None for column in columns):
            return None
        labels = [table.require(column, "data.label_column") for column in columns]
        group = None if options.group_column is None else table.find(as_in_training(options.group_column))
        samples = read_rows(table, labels, group, gaps, self._label_type)
        if not len(samples):
            if is_test:
                return None
            raise InputError(f"No row of {path} has a label. `trainctl predict` can label it.")
        cells = {feature.name: samples.cells[feature.name].values for feature in features}
        samples.notations = table_notations(table, cells, features, options.notation())
        read_values(samples, features, gaps)
        if self._label_type == "number":
            notations = (Notation(**stored) for stored in training["label_notations"])
            trained = dict(zip(samples.label_columns, notations, strict=False))
            respell_number_labels(samples, options.notation(), gaps, trained)
        identifying = [Feature(name, kind) for name, kind in training["identity"]]
        samples.identity = identity_of(samples, table, identifying, options.notation(), gaps)
        return samples


def _refuse_measurements(samples: RowSamples) -> None:
    """Refuse many different numbers as classes. In a table they are nearly always prices, ages or the like."""
    labels = [label for label in samples.labels.values if isinstance(label, str)]
    are_numbers = all(is_plain_number(re.sub(r"\s", "", bare(label))) for label in labels)
    if len(labels) > _MAX_NUMBERED_CLASSES and are_numbers:
        raise InputError(
            f"The task is classification, but the labels in {samples.source} are {len(labels):,} different numbers, "
            f"such as {labels[0]}. Use task=regression. If they really are classes, set data.label_type=single."
        )
