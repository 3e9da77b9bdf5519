"""Images, texts or both, listed with their labels in a table."""

import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.core.data import KeyRoles
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.io.numerals import is_plain_number
from trainctl.data.io.summary_rows import SummaryRows
from trainctl.data.io.table_paths import ImagePaths, SplitPaths
from trainctl.data.io.tables import Cell, Column, Row, named_delimiter, place, read_table
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.labels import LabelType
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Blobs, FolderFiles, RawLabel, Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.data.text.cells import TextCells, spread_columns
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_MAX_LISTED = 20  # missing files in a message


@dataclass(frozen=True)
class ImageColumnRules:
    """The rules for reading a table's image column.

    Attributes:
        root: The folder that the paths start from. None is the table's folder.
        skip_damaged: Whether a file that does not exist is skipped later, instead of refused now.
        optional: Whether an empty cell is allowed, in a row that has a text.
    """

    root: Path | str | None = None
    skip_damaged: bool = False
    optional: bool = False


@dataclass(kw_only=True, eq=False)
class ColumnOptions:
    """The config keys of any data in rows and columns.

    Args:
        label_column: The name or number of the label's column, or a list with a column for each class or number.
        label_separator: The separator between several labels in one cell. None detects it.
        group_column: The column of each sample's group. A group is never divided between splits.
    """

    label_column: Column | list[Column] = "label"
    label_separator: str | None = None
    group_column: Column | None = None

    def separator(self) -> str | None:
        """Return the separator between a sample's labels, if one is set."""
        return self.label_separator

    def label_columns(self) -> dict[str, Column]:
        """Return the label columns, under the keys `label:0`, `label:1` and so on."""
        columns = self.label_column if isinstance(self.label_column, list) else [self.label_column]
        return {f"label:{index}": column for index, column in enumerate(columns)}

    def columns_to_read(self, input_columns: dict[str, Any]) -> dict[str, Column]:
        """Return the columns of the inputs, the labels and the group, by the keys that a row's cells will have."""
        columns = spread_columns(input_columns) | self.label_columns()
        if self.group_column is not None:
            columns["group"] = self.group_column
        return columns


@dataclass(kw_only=True, eq=False)
class TableOptions(ColumnOptions):
    """The config keys of data in table files, and the reading of those files.

    Among a class's bases it goes before `LabelledData`. It also takes the keys of `ColumnOptions`.

    Args:
        train: The training table: CSV, TSV, JSON Lines or Parquet.
        val: A validation table, or several by name.
        test: A test table, or several by name.
        header: Whether the first row names the columns. None detects it.
        encoding: The text encoding of the tables. None detects it.
        delimiter: The character between cells, or its name, such as `tab`. None detects it.
    """

    train: Path | str | None
    val: SplitPaths = None
    test: SplitPaths = None
    header: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None
    key_roles = KeyRoles(training_files="train")

    def columns(self) -> dict[str, Any]:
        """Return each input field's column."""
        raise NotImplementedError

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        LabelledData.check_config(**options)
        try:
            "".encode(options.get("encoding") or "utf-8")
        except LookupError:
            raise InputError(f"'data.encoding': there is no '{options['encoding']}'. One such is cp1252.") from None
        named_delimiter(options.get("delimiter"))
        if options.get("label_column") == []:
            raise InputError("'data.label_column' must name at least one column.")

    def table_sources(self, label_type: LabelType | None, images: ImageColumnRules | None = None) -> dict[str, Source]:
        """Return, by split name, a function that reads the split's table.

        Args:
            label_type: The kind of label, which helps to tell a header from a sample.
            images: The rules for the image column, if there is one.
        """
        tables = named_splits(self.val, self.test)
        if self.train:
            tables = {"train": self.train} | tables
        rules = images or ImageColumnRules()
        return {name: partial(self._read, name, Path(table), label_type, rules) for name, table in tables.items()}

    def _read(self, split: str, table: Path, label_type: LabelType | None, rules: ImageColumnRules) -> Samples | None:
        """Read one split's table. Return None for a test table without labels."""
        label_columns = self.label_columns()
        columns = self.columns_to_read(self.columns())
        is_test = split.startswith("test")
        optional = [] if split == "train" else ["group"]
        if is_test:
            optional += label_columns
        samples = Samples(table)
        images = _ImageCells(samples, table, rules)
        texts = TextCells()
        summaries = SummaryRows()
        for row in read_table(table, columns, optional, self.header, self.encoding, self.delimiter):
            cells = row.cells
            label = raw_label([cells.get(key, "") for key in label_columns]) if label_columns else ""
            has_input = bool(cells.get("text") or cells.get("image"))
            if "label:0" in cells and summaries.includes(row.heading, has_input, label, samples):
                log.info(f"{row.place} sums up the rows above it, and is left out.")
                continue
            name = images.add(row) if "image" in cells else None
            text = texts.read(cells, label, partial(place, table, row.line)) if "text" in cells else None
            samples.add(label, name, text, row.line)
            if "group" in cells:
                samples.groups.append(_text(row, "group"))
        samples.text_pairs = texts.finish(table, len(label_columns))
        if not len(samples):
            raise InputError(f"{table} has no rows.")
        if label_columns and is_test and not any(any(label) for label in samples.labels.values):
            return None
        samples.label_columns = [str(column) for column in label_columns.values()]
        self._refuse_possible_header(samples, columns, label_type)
        if "image" in columns:
            images.finish()
        _check_empty_texts(samples)
        return samples

    def _refuse_possible_header(
        self, samples: Samples, columns: dict[str, Column], label_type: LabelType | None
    ) -> None:
        """Refuse a first row whose label suggests that it is a header.

        With columns by number, a header of unusual names would become a sample with a class of its own.
        """
        has_named_column = any(isinstance(column, str) for column in columns.values())
        if self.header is not None or samples.lines[0] != 1 or has_named_column:
            return
        first, *rest = samples.labels.values
        if not isinstance(first, str) or not rest or is_plain_number(first) or (samples.labels.codes == 0).sum() > 1:
            return
        rest_are_numbers = all(isinstance(label, str) and is_plain_number(label) for label in rest)
        if rest_are_numbers or (label_type != "multi" and len(samples) > 3 * len(rest)):
            raise InputError(
                f"{samples.place(0)} may be a header, since no other row has the label '{first}'. "
                "Set data.header=true if it is, or data.header=false."
            )


@dataclass(kw_only=True, eq=False)
class ImageTable(TableOptions, ImageOptions, LabelledData):
    """Images listed with their labels in a table.

    It also takes the keys of `TableOptions`, `ImageOptions` and `LabelledData`.

    Args:
        image_column: The column of the images' paths. In a Parquet file it may hold the images themselves.
        root: The folder that the paths start from. None is the table's folder.
    """

    image_column: Column = "image"
    root: Path | str | None = None
    key_roles = KeyRoles(media_folders=True)

    def input_fields(self) -> list[LabelledInput]:
        return [ImageInput(self)]

    def columns(self) -> dict[str, Column]:
        return {"image": self.image_column}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return self.table_sources(self.label_type, ImageColumnRules(self.root, self.skip_damaged))


@dataclass(kw_only=True, eq=False)
class TextTable(TableOptions, TextOptions, LabelledData):
    """Texts, or pairs of texts, with their labels in a table.

    It also takes the keys of `TableOptions`, `TextOptions` and `LabelledData`.

    Args:
        text_column: The column of the texts. Two columns make a pair of texts.
    """

    text_column: Column | list[Column] = "text"

    def input_fields(self) -> list[LabelledInput]:
        return [TextInput(self)]

    def columns(self) -> dict[str, Any]:
        return {"text": self.text_column}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return self.table_sources(self.label_type)


def raw_label(cells: list[Cell]) -> RawLabel:
    """Return the label in a row's label cells: a string for one plain cell, and otherwise a tuple.

    A label loses the white space at its ends, unlike a text.
    """
    if len(cells) == 1 and not isinstance(cells[0], list):
        return str(cells[0]).strip()
    parts = cells if len(cells) > 1 else cells[0]
    return tuple(str(part).strip() for part in parts)


def _check_empty_texts(samples: Samples) -> None:
    """Warn of empty texts, and refuse a table that has no others."""
    if samples.texts is None:
        return
    empty = [index for index, text in enumerate(samples.texts) if not text.strip()]
    if len(empty) == len(samples):
        raise InputError(f"Every text in {samples.source} is empty. Is data.text_column right?")
    if empty:
        log.warning(f"{len(empty):,} rows have an empty text. The first is {samples.place(empty[0])}.")


def _text(row: Row, key: str) -> str:
    """Return a cell as stripped text."""
    cell = row.cells[key]
    if isinstance(cell, bytes):
        raise InputError(f"{row.place}: the {key} column holds bytes, not text.")
    return (" ".join(cell) if isinstance(cell, list) else cell).strip()


class _ImageCells:
    """The reader of a table's image column, whose images are all files or all embedded in the table."""

    def __init__(self, samples: Samples, table: Path, rules: ImageColumnRules) -> None:
        self._samples = samples
        self._rules = rules
        self._paths = ImagePaths(table, rules.root)
        self._embedded = Blobs()
        self._pending_empty = 0  # empty cells since the last embedded image
        self._missing: list[str] = []
        self._missing_count = 0

    def add(self, row: Row) -> str:
        """Record a row's image, and return its name."""
        cell = row.cells["image"]
        if self._rules.optional and not cell:
            if not _text(row, "text").strip():
                raise InputError(f"{row.place} has neither an image nor a text. Give it one, or remove the row.")
            self._pending_empty += 1
            return ""
        if isinstance(cell, bytes) and len(self._embedded) + self._pending_empty == len(self._samples):
            if self._pending_empty:
                self._embed_pending_empty()
            self._embedded.append(cell)
            return f"#{zlib.crc32(cell):08x}"
        if self._embedded:
            raise InputError(f"{row.place} holds no image, though the rows before it do.")
        name = _text(row, "image")
        name_on_disk = self._paths.spelling(name) if name else None
        if name_on_disk:
            return name_on_disk
        self._missing_count += 1
        if len(self._missing) < _MAX_LISTED:
            self._missing.append(f"{row.place}: {name[:200] or '(empty)'}")
        return name

    def finish(self) -> None:
        """Give the samples their files, and refuse missing ones unless they are to be skipped."""
        samples = self._samples
        if self._embedded:
            self._embed_pending_empty()
            samples.files = self._embedded
        else:
            samples.files = FolderFiles(self._paths.folder, samples.names)
        count = self._missing_count
        if not count or self._rules.skip_damaged:
            return
        lines = "".join(f"\n  {line}" for line in self._missing)
        if count > _MAX_LISTED:
            lines += "\n  ..."
        advice = "Fix the paths, or set data.skip_damaged=true to leave them out."
        if count == len(samples):
            advice = "Set data.root to the folder that the paths start from."
        raise InputError(f"{count:,} of {len(samples):,} images are not in {self._paths.folder}:{lines}\n{advice}")

    def _embed_pending_empty(self) -> None:
        for _ in range(self._pending_empty):
            self._embedded.append(b"")
        self._pending_empty = 0
