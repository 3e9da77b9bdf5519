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
from trainctl.data.text.cells import TextCells
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.errors import InputError, abridge, suggest
from trainctl.utils.extras import require

_BUILDERS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet", ".arrow": "arrow"}
_MAX_COLUMNS = 1000


@dataclass(kw_only=True, eq=False)
class HFDataset(ColumnOptions, ImageOptions, TextOptions, LabelledData):
    """A Hugging Face data set of images, texts or both.

    It also takes the keys of `ColumnOptions`, `ImageOptions`, `TextOptions` and `LabelledData`.

    Args:
        path: The `path` of `datasets.load_dataset`, or one data file, or a folder from `save_to_disk`.
        name: The `name` of `datasets.load_dataset`: the data set's configuration.
        train: The split to train on.
        val: The split to validate on, or several by name. None takes the splits that are named like one.
        test: The split to test on, or several by name. None takes the splits that are named like one.
        image_column: The column of the images. If neither input column is set, one is detected.
        text_column: The column of the texts. Two columns make a pair of texts.
    """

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

    def sources(self, evaluating: bool) -> dict[str, Source]:
        configured = named_splits(self.val, self.test)
        if self.train and (not evaluating or self.train in self._splits):
            configured = {"train": self.train} | configured
        for key, name in configured.items():
            if name not in self._splits:
                option = key.partition("_")[0]
                raise InputError(f"'data.{option}': {self.path} has no split '{name}'. {suggest(name, self._splits)}")
        configured_kinds = ("train", *(key.partition("_")[0] for key in configured))
        detected = {}
        for name in self._splits:
            split = split_name(name)
            if split and name not in configured.values() and not split.startswith(configured_kinds):
                detected[split] = name
        return {key: partial(self._read, key, name) for key, name in (configured | detected).items()}

    def columns(self) -> dict[str, Any]:
        """Return each input field's column.

        Unless they are set, the input is the one image column, or else the usual or the only column of text.
        """
        configured = {"image": self.image_column, "text": self.text_column}
        if any(configured.values()):
            return {field: column for field, column in configured.items() if column}
        features = self._splits.get(self.train or "", next(iter(self._splits.values()))).features
        taken = [*self.label_columns().values(), self.group_column]
        images = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
        strings = [name for name, feature in features.items() if "string" in getattr(feature, "dtype", "")]
        texts = [name for name in strings if name not in taken]
        usual_texts = [name for name in texts if name.lower() in ("text", "sentence")]
        candidates = images or usual_texts or texts
        if len(candidates) != 1:
            raise InputError(f"Set data.text_column or data.image_column. {self.path} has: {abridge(features, 20)}.")
        return {"image" if images else "text": candidates[0]}

    @cached_property
    def _splits(self) -> dict[str, Any]:
        """The loaded data set's splits, under its own names for them."""
        datasets = require("datasets", "data")
        path = Path(self.path)
        with self._loading():
            if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
                loaded = datasets.load_from_disk(self.path)
                return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
            source = self.path
            options: dict[str, Any] = {}
            looks_local = path.is_absolute() or self.path.startswith((".", "~")) or path.suffix in _BUILDERS
            if path.is_file():
                suffix = path.suffix.lower()
                if suffix not in _BUILDERS:
                    raise InputError(f"'data.path': {path} must end in one of {', '.join(_BUILDERS)}.")
                source = _BUILDERS[suffix]
                options["data_files"] = self.path
                if suffix == ".tsv":
                    options["sep"] = "\t"
            elif looks_local and not path.exists():
                raise InputError(f"'data.path': {path} does not exist.")
            if datasets.load_dataset_builder(source, self.name, **options).name == "csv":
                # Read every cell as text. Otherwise NA would be null, and 007 would be 7.
                options |= {"converters": dict.fromkeys(range(_MAX_COLUMNS), str), "na_filter": False}
            return dict(datasets.load_dataset(source, self.name, **options))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Turn the library's errors into `InputError`, and hide its progress bars unless there is a terminal."""
        datasets = require("datasets", "data")
        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        try:
            yield
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise InputError(f"'data.path': cannot load {self.path}. {error.__cause__ or error}") from None

    def _read(self, split: str, name: str) -> Samples | None:
        """Read the data set's split `name` as trainctl's `split`. Return None if it has no labels."""
        dataset = self._splits[name]
        label_keys = list(self.label_columns())
        wanted = self.columns_to_read(self.columns())
        lacks_label_column = isinstance(self.label_column, str) and self.label_column not in dataset.features
        if split.startswith("test") and lacks_label_column:
            return None
        columns = {key: self._find_column(dataset, key, column) for key, column in wanted.items()}
        samples = Samples(f"{self.path} ({name})")
        samples.label_columns = [columns[key] for key in label_keys]
        samples.only_for_training = True
        if len(label_keys) == 1 and self.label_type != "number":
            feature = dataset.features[samples.label_columns[0]]
            item_feature = getattr(feature, "feature", feature)  # of a list of labels
            samples.classes = getattr(item_feature, "names", None)
        if "image" in columns:
            samples.files = _ImageColumn(dataset, columns["image"], self.path)

        texts = TextCells()
        for line, cells in enumerate(_rows(dataset, columns), start=1):
            label = raw_label([_class_names(cells[key], samples.classes) for key in label_keys])
            file_name = image = cells.get("image")
            if isinstance(image, bytes):
                file_name = f"#{zlib.crc32(image):08x}"
                samples.embedded.append(hash_bytes(image))
            elif image:
                file_name = _relative_path(image, self.path)
            text = None
            if "text" in cells:
                text = texts.read(cells, label, partial("{}, row {}".format, samples.source, line))
            samples.add(label, file_name, text, line)
            if "group" in cells:
                samples.groups.append(str(cells["group"]).strip())
        samples.text_pairs = texts.finish(samples.source, len(label_keys))
        has_labels = any(any(label) for label in samples.labels.values)
        return samples if has_labels else None

    def _find_column(self, dataset: Any, key: str, column: Column) -> str:
        """Return the name of the column with this number or name. Letter case is ignored if nothing matches exactly."""
        names = dataset.column_names
        if isinstance(column, int) and 0 <= column < len(names):
            return names[column]
        if isinstance(column, str) and column in names:
            return column
        for name in names:
            if name.lower() == str(column).lower():
                return name
        option = f"data.{key.partition(':')[0]}_column"
        raise InputError(f"'{option}': {self.path} has no column '{column}'. {suggest(column, names)}")


class _ImageColumn:
    """A data set's images, which stay in its memory-mapped files and are decoded by trainctl like any others."""

    def __init__(self, dataset: Any, column: str, path: str) -> None:
        self._rows = dataset.select_columns(column).with_format("arrow")
        self._column = column
        self._folder = Path(path).parent if Path(path).is_file() else Path(path)

    def __getitem__(self, index: int) -> str | bytes:
        cell = as_cell(self._rows[index][self._column][0].as_py())
        return cell if isinstance(cell, bytes) else str(self._folder / str(cell))


def _rows(dataset: Any, columns: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yield each row's cells, under the keys of `columns`."""
    rows = dataset.select_columns(list(dict.fromkeys(columns.values()))).with_format("arrow")
    for batch in rows.iter(256):
        for record in batch.to_pylist():
            yield {key: as_cell(record[column]) for key, column in columns.items()}


def _class_names(cell: Cell, classes: list[str] | None) -> Cell:
    """Replace the indices in a `ClassLabel` cell with names. A withheld label, stored as -1, becomes empty."""
    if classes is None:
        return cell
    if isinstance(cell, list):
        return [classes[int(index)] for index in cell]
    return classes[int(cell)] if cell not in ("", "-1") else ""


def _relative_path(file: str, folder: str) -> str:
    return file.removeprefix(os.path.realpath(folder) + "/").removeprefix(f"{folder}/")
