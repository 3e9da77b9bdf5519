"""From what the user names (files, folders, tables, text) to a stream of single inputs."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.folders import IMAGE_SUFFIXES, find_files
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.io.tables import TABLE_SUFFIXES, Column, MissingColumn, Row, read_table
from trainctl.data.text.cells import SECOND, TextCells, spread_columns
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

MAX_TEXT = 1_000_000
"""Characters that are read of one text. A model sees far fewer."""

_FILE_SUFFIXES = (*TABLE_SUFFIXES, *IMAGE_SUFFIXES, ".npy", ".xlsx", ".xls", ".pdf", ".docx")
_IN_FOLDERS = {"image": IMAGE_SUFFIXES, "text": (".txt",), "array": (".npy",)}


class Item(NamedTuple):
    shown: dict[str, Any]
    """The columns that tell it from the others in the output."""
    raw: dict[str, Any]
    """By field: `image`, `text` or `array`."""
    place: str = ""
    """Where to look if it is at fault, where its name does not say."""


@dataclass
class InputReader:
    fields: tuple[str, ...]
    """What the model takes."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """Where the training table had them."""
    shape: list[int] | None = None
    """Of one array."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """`text_column`, `image_column`, `root`, `header`, `encoding` and `delimiter`, as far as the user gave them."""
    caption: str | None = None
    """The text for image files, where the model takes both."""
    output: Path | None = None
    """A file that is about to be written, and so must not be read."""
    optional: bool = False
    """Whether the model is made for pairs that lack their image or their text."""
    image_place: str | None = None
    """Where a published layout keeps an image that its table does not lead to, from the table's folder."""

    def read(self, arguments: Sequence[str], literals: bool = True) -> Iterator[Item]:
        """Every argument is looked at now, so that a mistyped last one wastes no work. Files are read as needed."""
        return chain.from_iterable([self._source(argument, literals) for argument in arguments])

    def _source(self, argument: str, literals: bool) -> Iterable[Item]:
        if argument == "-":
            return self._lines(_standard_input(), None)
        path = os.path.expanduser(argument)  # noqa: PTH111  (these never raise, even on a long text)
        if os.path.isdir(path):  # noqa: PTH112
            return self._folder(path)
        if os.path.exists(path):  # noqa: PTH110
            return self._file(path)
        literals = literals and self.fields == ("text",)
        if literals and not _is_meant_as_path(path):
            return [text_item(argument)]
        advice = " To label it as text, put --text before it." if literals else ""
        raise InputError(f"There is no file or folder '{argument}'.{_nearest(path)}{advice}")

    def _folder(self, folder: str) -> Iterable[Item]:
        kind = self.fields[0]
        paths, others = find_files(folder, _IN_FOLDERS[kind])
        wanted = "images" if kind == "image" else f"{_IN_FOLDERS[kind][0]} files"
        if not paths:
            advice = " Name a table in it, or put --text before a literal text." if kind == "text" else ""
            raise InputError(f"{folder} holds no {wanted}{f', only {others:,} other files' if others else ''}.{advice}")
        if others:
            log.info(
                f"Skipped {others:,} other {'file' if others == 1 else 'files'} in {folder}: only {wanted} are read."
            )
        for path in paths if self.output else ():
            self._refuse_output(path)
        if kind == "text":
            return map(self._document, paths)
        return map(self._image, paths) if kind == "image" else chain.from_iterable(map(self._arrays, paths))

    def _file(self, path: str) -> Iterable[Item]:
        self._refuse_output(path)
        suffix = Path(path).suffix.lower()
        if self.fields == ("array",):
            if suffix == ".npy":
                return self._arrays(path)
            raise InputError(
                f"Cannot use {path}: the run's own dataset did the preprocessing, so the model takes only ready "
                f"arrays, in .npy files, of shape {self.shape} or a stack of those."
            )
        if suffix == ".txt":
            return self._text_file(Path(path))
        if suffix in (*TABLE_SUFFIXES, ".xlsx", ".xls", ".gz"):  # the reader says how to save the last three
            return self._table(Path(path))
        if "image" in self.fields:
            return [self._image(path)]
        raise InputError(f"The model takes text, but {path} is no table ({' '.join(TABLE_SUFFIXES)}).")

    def _image(self, path: str, found: str | None = None, place: str = "") -> Item:
        if self.fields == ("image",):
            return Item({"input": path}, {"image": found or path}, place)
        if self.caption is None and self.optional:
            return Item({"input": path, "text": ""}, {"image": found or path, "text": ""}, place)
        if self.caption is None:
            raise InputError(f"The model takes a text with each image. Add --text for {path}, or give a table of both.")
        return Item({"input": path, "text": self.caption}, {"image": found or path, "text": self.caption}, place)

    def _document(self, path: str) -> Item:
        with self._opened(Path(path)) as file:
            return Item({"input": path}, {"text": file.read(MAX_TEXT).strip()})

    def _arrays(self, path: str) -> Iterator[Item]:
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            array = None
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InputError(f"Cannot read {path} as an array of numbers. Write it with numpy.save.")
        if list(array.shape) == self.shape:
            yield Item({"input": path}, {"array": array}, path)
        elif array.ndim and list(array.shape[1:]) == self.shape:
            for index, row in enumerate(array):
                yield Item({"input": f"{path}[{index}]"}, {"array": row}, f"{path}[{index}]")
        else:
            raise InputError(
                f"{path} has shape {list(array.shape)}. The model takes {self.shape}, or a stack of those."
            )

    def _text_file(self, path: Path) -> Iterator[Item]:
        """One input a line, unless it starts as a table does."""
        with self._opened(path) as file:
            first = next((line for line in file if line.strip()), "")
            names = {
                str(name).casefold()
                for name in (*self.fields, *spread_columns(self.columns).values())
                if isinstance(name, str)
            }
            has_header = names & {cell.strip(' "\n\ufeff').casefold() for cell in re.split("[,;\t]", first)}
            numbered = "\t" in first and any(isinstance(column, int) for column in self.columns.values())
            if has_header or numbered or self.options.keys() - {"encoding", "root"}:
                yield from self._table(path, file.encoding)
            else:
                file.seek(0)
                yield from self._lines(file, path)

    def _lines(self, lines: Iterable[str], path: Path | None) -> Iterator[Item]:
        paths = ImagePaths(path, self.options.get("root")) if path else None
        for number, line in enumerate(lines, start=1):
            if not (text := line.removeprefix("\ufeff").strip()):
                continue
            place = f"{path or 'Standard input'}, line {number}"
            if self.fields == ("text",):
                yield text_item(text, place)
            elif "image" in self.fields:
                yield self._image(text, self._find(paths, text), place)
            else:
                yield from self._file(text)

    def _table(self, path: Path, encoding: str | None = None) -> Iterator[Item]:
        paths, count, empty, first_empty = ImagePaths(path, self.options.get("root")), 0, 0, ""
        for count, row in enumerate(self._rows(path, encoding), start=1):  # noqa: B007
            raw: dict[str, Any] = dict(row.cells)
            if "text" in raw:
                raw["text"] = TextCells().read(row.cells, "", partial(getattr, row, "place"))
                raw.pop(SECOND, None)
            for name, cell in raw.items():
                if isinstance(cell, list):
                    raise InputError(f"{row.place}: the {name} must be one string, not a {type(cell).__name__}.")
            shown = {"input": row.place if isinstance(first := raw[self.fields[0]], bytes) else first}
            if len(self.fields) > 1:
                shown["text"] = raw["text"]
            if isinstance(image := raw.get("image"), str):
                raw["image"] = self._find(paths, self._placed(image.strip(), path, paths)) if image else None
            if raw.get("text") == "" and not self.optional:
                empty, first_empty = empty + 1, first_empty or row.place
            yield Item(shown, raw, row.place)
        if empty:
            log.warning(f"{empty:,} of the {count:,} rows have an empty text. The first is {first_empty}.")
        if not count:
            log.warning(f"{path} has no rows.")

    def _rows(self, path: Path, encoding: str | None) -> Iterator[Row]:
        """By the training table's column names or the plain ones; by its column numbers only if neither is there."""
        typed = {name: self.options[key] for name in self.fields if (key := f"{name}_column") in self.options}
        trained, plain = {**self.columns, **typed}, {name: name for name in self.fields} | typed
        numbered = any(isinstance(column, int) for column in self.columns.values())
        attempts = [trained] if plain == trained else [plain, trained] if numbered else [trained, plain]
        header, failures = self.options.get("header"), []
        for columns in [trained] if header is False else attempts:
            encoding = encoding or self.options.get("encoding")
            rows = read_table(path, spread_columns(columns), (), header, encoding, self.options.get("delimiter"))
            try:
                first = next(rows, None)
            except MissingColumn as error:
                failures.append(error)
                continue
            return chain([first], rows) if first else iter(())
        raise failures[-1 if numbered else 0]

    def _placed(self, cell: str, table: Path, paths: ImagePaths) -> str:
        if self.image_place is None or paths.spelling(cell):
            return cell
        place = self.image_place.replace("SPLIT", table.stem.partition("_")[0])
        return paths.spelling(f"{place.replace('CLASS', cell.rpartition('_')[0])}/{cell}") or cell

    def _find(self, paths: ImagePaths | None, cell: str) -> str:
        found = (paths and paths.find(cell)) or cell
        self._refuse_output(found)
        return found

    def _refuse_output(self, path: str) -> None:
        if self.output and os.path.exists(self.output) and os.path.exists(path) and self.output.samefile(path):  # noqa: PTH110
            raise InputError(f"--output {self.output} would overwrite an input. Choose another name.")

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with path.open(encoding=self.options.get("encoding") or encoding_of(path)) as file:
                yield file
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{path} mixes encodings. Save it as UTF-8, or set data.encoding.") from None


def text_item(text: str, place: str = "") -> Item:
    return Item({"input": text}, {"text": text[:MAX_TEXT]}, place)


def _standard_input() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeError:
        raise InputError(f"Standard input is not in {sys.stdin.encoding}.") from None


def _is_meant_as_path(text: str) -> bool:
    """`reviews.csv` and `data/new` are; `10/10`, `and/or` and a sentence are not."""
    if "\n" in text or len(text) > 1000 or "://" in text:
        return False
    folder, one_word = text.rstrip("/").rpartition("/")[0], not re.search(r"\s", text)
    if text.lower().endswith(_FILE_SUFFIXES):
        return len(text.rpartition("/")[2].split()) <= 4
    if one_word and re.search(r"^(\.{0,2}|~)/[\w.]|\w/$", text):
        return True
    return bool(folder.strip("./")) and os.path.isdir(folder)  # noqa: PTH112


def _nearest(path: str) -> str:
    folder, slash, name = path.rstrip("/").rpartition("/")
    try:
        names = os.listdir(folder or slash or ".")[:10_000]  # noqa: PTH208
    except (OSError, ValueError):
        return ""
    close = suggest(name, names, folder + slash)
    return f" {close}" if close.startswith("Did") else ""
