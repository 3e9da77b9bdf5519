"""A Hugging Face data set, from the hub or from local files."""

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trainctl.data.datasets.table import ColumnOptions, raw_label
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.io.folders import split_name
from trainctl.data.io.hashing import hash_bytes
from trainctl.data.io.tables import Cell, Column, as_cell
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.data.text.cells import TextCells, spread_columns
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.extras import require

_BUILDERS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet", ".arrow": "arrow"}
_MAX_COLUMNS = 1000


@dataclass(kw_only=True, eq=False)
class HFDataset(ColumnOptions, ImageOptions, TextOptions, LabelledData):
    """`path` and `name` are those of `datasets.load_dataset`. One file or a `save_to_disk` folder will do too."""

    path: str
    name: str | None = None
    train: str | None = "train"
    val: str | dict[str, str] | None = None
    test: str | dict[str, str] | None = None
    image_column: str | None = None
    text_column: str | list[str] | None = None

    def prepare(self) -> None:
        _ = self._splits

    def input_fields(self) -> list[LabelledInput]:
        columns = self.columns()
        return [field for field in (ImageInput(self), TextInput(self)) if field.name in columns]

    def sources(self, scoring: bool) -> dict[str, Source]:
        given = ({"train": self.train} if self.train else {}) | named_splits(self.val, self.test)
        if scoring and self.train not in self._splits:
            given.pop("train", None)
        for key, name in given.items():
            if name not in self._splits:
                option = key.partition("_")[0]
                raise InputError(f"'data.{option}': {self.path} has no split '{name}'. {suggest(name, self._splits)}")
        chosen = tuple({key.partition("_")[0] for key in given} | {"train"})
        usual = {split_name(name) or "train": name for name in self._splits if name not in given.values()}
        usual = {key: name for key, name in usual.items() if not key.startswith(chosen)}
        return {key: partial(self._read, key, name) for key, name in (given | usual).items()}

    def columns(self) -> dict[str, Any]:
        """Unless they are named, the input is the one image column, or else the usual or the only column of text."""
        given = {"image": self.image_column, "text": self.text_column}
        if any(given.values()):
            return {field: column for field, column in given.items() if column}
        features = self._splits.get(self.train or "", next(iter(self._splits.values()))).features
        taken = [*self.label_columns().values(), self.group_column]
        images = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
        texts = [
            name for name, each in features.items() if "string" in getattr(each, "dtype", "") and name not in taken
        ]
        found = images or [name for name in texts if name.lower() in ("text", "sentence")] or texts
        if len(found) != 1:
            raise InputError(f"Set data.text_column or data.image_column. {self.path} has: {abridge(features, 20)}.")
        return {"image" if images else "text": found[0]}

    @cached_property
    def _splits(self) -> dict[str, Any]:
        datasets, path = require("datasets", "hf"), Path(self.path)
        with self._loading():
            if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
                loaded = datasets.load_from_disk(self.path)
                return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
            source, options = self.path, dict[str, Any]()
            if path.is_file():
                if path.suffix.lower() not in _BUILDERS:
                    raise InputError(f"'data.path': {path} must end in one of {', '.join(_BUILDERS)}.")
                source, options = _BUILDERS[path.suffix.lower()], {"data_files": self.path}
                options |= {"sep": "\t"} if path.suffix.lower() == ".tsv" else {}
            elif not path.exists() and (
                path.is_absolute() or self.path.startswith((".", "~")) or path.suffix in _BUILDERS
            ):
                raise InputError(f"'data.path': {path} does not exist.")
            if datasets.load_dataset_builder(source, self.name, **options).name == "csv":
                # Or NA would be null, and 007 would be 7.
                options |= {"converters": dict.fromkeys(range(_MAX_COLUMNS), str), "na_filter": False}
            return dict(datasets.load_dataset(source, self.name, **options))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        datasets = require("datasets", "hf")
        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        try:
            yield
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise InputError(f"'data.path': cannot load {self.path}. {error.__cause__ or error}") from None

    def _read(self, split: str, name: str) -> Samples | None:
        dataset, labels, samples = self._splits[name], self.label_columns(), Samples(f"{self.path} ({name})")
        wanted = (
            spread_columns(self.columns())
            | labels
            | ({} if self.group_column is None else {"group": self.group_column})
        )
        if (
            split.startswith("test")
            and isinstance(self.label_column, str)
            and self.label_column not in dataset.features
        ):
            return None
        columns = {key: self._column(dataset, key, column) for key, column in wanted.items()}
        samples.label_columns, samples.only_for_training = [columns[key] for key in labels], True
        if len(labels) == 1 and self.label_type != "number":
            feature = dataset.features[samples.label_columns[0]]
            samples.classes = getattr(getattr(feature, "feature", feature), "names", None)
        if "image" in columns:
            samples.images = _Images(dataset, columns["image"], self.path)

        texts = TextCells()
        for line, cells in enumerate(_rows(dataset, columns), start=1):
            label = raw_label([_named(cells[key], samples.classes) for key in labels])
            image = cells.get("image")
            file = f"#{zlib.crc32(image):08x}" if isinstance(image, bytes) else image and _relative(image, self.path)
            text = (
                texts.read(cells, label, partial("{}, row {}".format, samples.source, line))
                if "text" in cells
                else None
            )
            samples.add(label, file, text, line)
            if isinstance(image, bytes):
                samples.embedded.append(hash_bytes(image))
            if "group" in cells:
                samples.groups.append(str(cells["group"]).strip())
        samples.text_pairs = texts.finish(samples.source, len(labels))
        return samples if any(any(label) for label in samples.labels.values) else None

    def _column(self, dataset: Any, key: str, column: Column) -> str:
        names = dataset.column_names
        if isinstance(column, int) and 0 <= column < len(names):
            return names[column]
        found = [name for name in names if name == column] or [n for n in names if n.lower() == str(column).lower()]
        if not found:
            option = f"data.{key.partition(':')[0]}_column"
            raise InputError(f"'{option}': {self.path} has no column '{column}'. {suggest(column, names)}")
        return found[0]


class _Images:
    """They stay in the data set's memory-mapped files, and go through our decoder like any others."""

    def __init__(self, dataset: Any, column: str, path: str) -> None:
        self._rows, self._column = dataset.select_columns(column).with_format("arrow"), column
        self._folder = Path(path).parent if Path(path).is_file() else Path(path)

    def __getitem__(self, index: int) -> str | bytes:
        cell = as_cell(self._rows[index][self._column][0].as_py())
        return cell if isinstance(cell, bytes) else str(self._folder / str(cell))


def _rows(dataset: Any, columns: dict[str, str]) -> Iterator[dict[str, Any]]:
    rows = dataset.select_columns(list(dict.fromkeys(columns.values()))).with_format("arrow")
    for batch in rows.iter(256):
        for record in batch.to_pylist():
            yield {key: as_cell(record[column]) for key, column in columns.items()}


def _named(cell: Cell, classes: list[str] | None) -> Cell:
    """A `ClassLabel` is stored as its index, and as -1 where it is withheld."""
    if classes is None:
        return cell
    if isinstance(cell, list):
        return [classes[int(index)] for index in cell]
    return classes[int(cell)] if cell not in ("", "-1") else ""


def _relative(file: str, path: str) -> str:
    return file.removeprefix(os.path.realpath(path) + "/").removeprefix(f"{path}/")
