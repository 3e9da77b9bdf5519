"""Images, texts or both, listed with their labels in a table."""

import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from trainctl.core.data import KeyRoles
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.io.numerals import is_plain_number
from trainctl.data.io.summary_rows import SummaryRows
from trainctl.data.io.table_paths import ImagePaths, SplitPaths
from trainctl.data.io.tables import Cell, Column, Row, named_delimiter, place, read_table
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Blobs, Files, RawLabel, Samples, Source
from trainctl.data.splits.names import named_splits
from trainctl.data.text.cells import TextCells, spread_columns
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_LISTED = 20  # missing files in a message


@dataclass(kw_only=True, eq=False)
class ColumnOptions:
    """The config keys of any data in rows and columns."""

    label_column: Column | list[Column] = "label"
    label_separator: str | None = None
    group_column: Column | None = None

    def separator(self) -> str | None:
        return self.label_separator

    def label_columns(self) -> dict[str, Column]:
        listed = self.label_column if isinstance(self.label_column, list) else [self.label_column]
        return {f"label:{index}": column for index, column in enumerate(listed)}


@dataclass(kw_only=True, eq=False)
class TableOptions(ColumnOptions):
    """The config keys of data in table files, and the reading of those files. It goes before `LabelledData`."""

    train: Path | str | None
    val: SplitPaths = None
    test: SplitPaths = None
    header: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None
    optional_images: ClassVar[bool] = False
    """Whether an empty image cell is allowed, in a row that has a text."""
    key_roles = KeyRoles(training_files="train")

    def columns(self) -> dict[str, Any]:
        """Return each input field's column."""
        raise NotImplementedError

    @staticmethod
    def check_config(**options: Any) -> None:
        LabelledData.check_config(**options)
        try:
            "".encode(options.get("encoding") or "utf-8")
        except LookupError:
            raise InputError(f"'data.encoding': there is no '{options['encoding']}'. One such is cp1252.") from None
        named_delimiter(options.get("delimiter"))
        if options.get("label_column") == []:
            raise InputError("'data.label_column' must name at least one column.")

    def sources(self, scoring: bool) -> dict[str, Source]:
        tables = ({"train": self.train} if self.train else {}) | named_splits(self.val, self.test)
        return {name: partial(self._read, name, Path(table)) for name, table in tables.items()}

    def _read(self, split: str, table: Path) -> Samples | None:
        labels, samples = self.label_columns(), Samples(table)
        columns = (
            spread_columns(self.columns())
            | labels
            | ({} if self.group_column is None else {"group": self.group_column})
        )
        optional = [] if split == "train" else ["group", *labels] if split.startswith("test") else ["group"]
        images = _ImageCells(samples, ImagePaths(table, getattr(self, "root", None)), self.optional_images)
        texts = TextCells()
        summaries = SummaryRows()
        for row in read_table(table, columns, optional, self.header, self.encoding, self.delimiter):
            cells = row.cells
            label = raw_label([cells.get(key, "") for key in labels]) if labels else ""
            has_input = bool(cells.get("text") or cells.get("image"))
            if "label:0" in cells and summaries.includes(row.heading, has_input, label, samples):
                log.info(f"{row.place} sums up the rows above it, and is left out.")
                continue
            name = images.add(row) if "image" in cells else None
            text = texts.read(cells, label, partial(place, table, row.line)) if "text" in cells else None
            samples.add(label, name, text, row.line)
            if "group" in cells:
                samples.groups.append(_text(row, "group"))
        samples.text_pairs = texts.finish(table, len(labels))
        if not len(samples):
            raise InputError(f"{table} has no rows.")
        if labels and split.startswith("test") and not any(any(label) for label in samples.labels.values):
            return None
        samples.label_columns = [str(column) for column in labels.values()]
        self._refuse_unsure_header(samples, columns)
        if "image" in columns:
            images.finish(getattr(self, "skip_damaged", False))
        if samples.texts is not None and (empty := [i for i in range(len(samples)) if not samples.texts[i].strip()]):
            if len(empty) == len(samples):
                raise InputError(f"Every text in {table} is empty. Is data.text_column right?")
            log.warning(f"{len(empty):,} rows have an empty text. The first is {samples.place(empty[0])}.")
        return samples

    def _refuse_unsure_header(self, samples: Samples, columns: dict[str, Column]) -> None:
        """With columns by number, a header of unusual names would become a sample with a class of its own."""
        if self.header is not None or samples.lines[0] != 1 or any(isinstance(c, str) for c in columns.values()):
            return
        first, *rest = samples.labels.values
        if not isinstance(first, str) or not rest or is_plain_number(first) or (samples.labels.codes == 0).sum() > 1:
            return
        numbers = all(isinstance(label, str) and is_plain_number(label) for label in rest)
        if numbers or (getattr(self, "label_type", None) != "multi" and len(samples) > 3 * len(rest)):
            raise InputError(
                f"{samples.place(0)} may be a header, since no other row has the label '{first}'. "
                "Set data.header=true if it is, or data.header=false."
            )


@dataclass(kw_only=True, eq=False)
class ImageTable(TableOptions, ImageOptions, LabelledData):
    """Paths are relative to the table, or to `root`. A Parquet file may hold the images themselves."""

    image_column: Column = "image"
    root: Path | str | None = None
    key_roles = KeyRoles(media_folders=True)

    def input_fields(self) -> list[LabelledInput]:
        return [ImageInput(self)]

    def columns(self) -> dict[str, Column]:
        return {"image": self.image_column}


@dataclass(kw_only=True, eq=False)
class TextTable(TableOptions, TextOptions, LabelledData):
    """Texts, or pairs of texts, with their labels in a table."""

    text_column: Column | list[Column] = "text"
    """Two columns make a pair of texts."""

    def input_fields(self) -> list[LabelledInput]:
        return [TextInput(self)]

    def columns(self) -> dict[str, Any]:
        return {"text": self.text_column}


def raw_label(cells: list[Cell]) -> RawLabel:
    """A text keeps the white space at its ends. A label does not."""
    if len(cells) == 1 and not isinstance(cells[0], list):
        return str(cells[0]).strip()
    return tuple(str(cell).strip() for cell in (cells if len(cells) > 1 else cells[0]))


def _text(row: Row, key: str) -> str:
    cell = row.cells[key]
    if isinstance(cell, bytes):
        raise InputError(f"{row.place}: the {key} column holds bytes, not text.")
    return (" ".join(cell) if isinstance(cell, list) else cell).strip()


class _ImageCells:
    """A table's images, which are all files or all in the table."""

    def __init__(self, samples: Samples, paths: ImagePaths, optional: bool) -> None:
        self._optional, self._empty = optional, 0
        self._samples, self._paths, self._blobs = samples, paths, Blobs()
        self._missing: list[str] = []
        self._missing_count = 0

    def add(self, row: Row) -> str:
        """The image's name."""
        cell = row.cells["image"]
        if self._optional and not cell:
            if not _text(row, "text").strip():
                raise InputError(f"{row.place} has neither an image nor a text. Give it one, or remove the row.")
            self._empty += 1
            return ""
        if isinstance(cell, bytes) and len(self._blobs) + self._empty == len(self._samples):
            for each in (*[b""] * self._empty, cell):
                self._blobs.append(each)
            self._empty = 0
            return f"#{zlib.crc32(cell):08x}"
        if self._blobs:
            raise InputError(f"{row.place} holds no image, though the rows before it do.")
        name = _text(row, "image")
        if (found := name and self._paths.spelling(name)) in ("", None):
            self._missing_count += 1
            self._missing += [f"{row.place}: {name[:200] or '(empty)'}"] * (len(self._missing) < _LISTED)
        return found or name

    def finish(self, skip_damaged: bool) -> None:
        samples, count = self._samples, self._missing_count
        for _ in range(self._empty if self._blobs else 0):
            self._blobs.append(b"")
        samples.images = self._blobs or Files(self._paths.folder, samples.names)
        if count and not skip_damaged:
            lines = "".join(f"\n  {line}" for line in self._missing) + "\n  ..." * (count > _LISTED)
            advice = "Correct them, or set data.skip_damaged=true to leave them out."
            if count == len(samples):
                advice = "Set data.root to the folder that the paths start from."
            raise InputError(f"{count:,} of {len(samples):,} images are not in {self._paths.folder}:{lines}\n{advice}")
