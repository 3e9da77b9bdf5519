"""From what the user names (files, folders, tables, text) to a stream of single inputs."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.folders import IMAGE_SUFFIXES, find_files
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.io.tables import TABLE_SUFFIXES, MissingColumn, Row, read_table
from trainctl.data.text.cells import TextCells, spread_columns
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

MAX_TEXT = 1_000_000
"""Characters that are read of one text. A model sees far fewer."""

_FILE_SUFFIXES = (*TABLE_SUFFIXES, *IMAGE_SUFFIXES, ".npy", ".xlsx", ".xls", ".pdf", ".docx")
_UNREADABLE_TABLES = (".xlsx", ".xls", ".gz")  # the table reader says how to save them
_JSON_OBJECT = re.compile(r'\{\s*"\w+"\s*:.*\}')


class Item(NamedTuple):
    """One input to predict on."""

    shown: dict[str, Any]
    """The columns that tell it from the others in the output."""
    raw: dict[str, Any]
    """The arguments of `Preprocessor.encode`."""
    place: str = ""
    """Its location for error messages, such as `table.csv, line 3`, unless its name says that."""


class InputReader:
    """Finds and reads the raw inputs of a model, by the fields of its preprocessor.

    Args:
        preprocessor: Its fields are an array, or else a file, a text or one of each.
        options: `FIELD_column`, `root`, `header`, `encoding` and `delimiter`, as far as the user gave them.
        caption: The text for each file, where the model takes both.
        output: A file that is about to be written, and so must not be read.
        picture_folders: Folders that are being written in, which are passed over inside a folder of inputs.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        options: Mapping[str, Any] | None = None,
        caption: str | None = None,
        output: Path | None = None,
        picture_folders: Sequence[Path] = (),
    ) -> None:
        self._preprocessor = preprocessor
        self._options = options or {}
        self._caption = caption
        self._output = output
        self._picture_folders = [folder.resolve() for folder in picture_folders]
        self._fields = preprocessor.fields
        self._file = field_of_kind(preprocessor, "file", "image")
        self._text = field_of_kind(preprocessor, "text")
        self._array = field_of_kind(preprocessor, "array")

    def read(self, arguments: Sequence[str], literals: bool = True) -> Iterator[Item]:
        """Stream the inputs that `arguments` name. With `literals`, one that is no path may be a text.

        Every argument is looked at now, so that a mistyped last one wastes no work. Files are read as needed.
        """
        return chain.from_iterable([self._read_argument(argument, literals) for argument in arguments])

    def text_item(self, text: str, place: str = "") -> Item:
        """Make the input of a model that takes a text, alone or with a file that it can do without."""
        assert self._text is not None
        if self._file:
            return Item({"input": "", "text": text}, {self._file.name: None, self._text.name: text}, place)
        return Item({"input": text}, {self._text.name: text[:MAX_TEXT]}, place)

    def _read_argument(self, argument: str, literals: bool) -> Iterable[Item]:
        if argument == "-":
            return self._read_lines(_standard_input(), None)
        path = os.path.expanduser(argument)  # noqa: PTH111  (these never raise, even on a long text)
        if os.path.isdir(path):  # noqa: PTH112
            return self._read_folder(path)
        if os.path.exists(path):  # noqa: PTH110
            return self._read_file(path)
        takes_literal = literals and self._fields == (self._text,)
        if takes_literal and not _is_meant_as_path(path):
            return [self.text_item(argument)]
        advice = " To label it as text, put --text before it." if takes_literal else ""
        raise InputError(f"There is no file or folder '{argument}'.{_nearest(path)}{advice}")

    def _read_folder(self, folder: str) -> Iterable[Item]:
        field = self._file or self._fields[0]
        suffixes = tuple(suffix.lower() for suffix in field.suffixes) or (".txt",)
        paths, others = find_files(folder, suffixes)
        for written in self._picture_folders:
            if written == Path(folder).resolve():
                raise InputError(f"{folder} holds the inputs. Choose another folder to write in.")
            if written.is_relative_to(Path(folder).resolve()):
                prefix = os.path.join(folder, written.relative_to(Path(folder).resolve()), "")  # noqa: PTH118
                paths = [path for path in paths if not path.startswith(prefix)]
        wanted = "images" if field.kind == "image" else f"{' or '.join(suffixes)} files"
        if not paths:
            rest = f", only {others:,} other files" if others else ""
            advice = " Name a table in it, or put --text before a literal text." if field is self._text else ""
            raise InputError(f"{folder} holds no {wanted}{rest}.{advice}")
        if others:
            noun = "file" if others == 1 else "files"
            log.info(f"Skipped {others:,} other {noun} in {folder}: only {wanted} are read.")
        if self._output:
            for path in paths:
                self._refuse_output(path)
        if field is self._array:
            return chain.from_iterable(map(self._read_arrays, paths))
        return map(self._file_item if self._file else self._document_item, paths)

    def _read_file(self, path: str) -> Iterable[Item]:
        self._refuse_output(path)
        suffix = Path(path).suffix.lower()
        if self._array:
            return self._read_arrays(path)
        if self._file and self._file.kind == "file" and path.lower().endswith(self._file.suffixes):
            return [self._file_item(path)]
        if suffix == ".txt":
            return self._read_text_file(Path(path))
        if suffix in (*TABLE_SUFFIXES, *_UNREADABLE_TABLES):
            return self._read_table(Path(path))
        if self._file:
            return [self._file_item(path)]
        raise InputError(f"The model takes text, but {path} is not a table ({' '.join(TABLE_SUFFIXES)}).")

    def _file_item(self, name: str, path: str | None = None, place: str = "") -> Item:
        assert self._file is not None
        raw = {self._file.name: path or name}
        if self._text is None:
            return Item({"input": name}, raw, place)
        if self._caption is None and not self._text.optional:
            raise InputError(
                f"The model takes a text with each {self._file.name}. Add --text for {name}, or give a table of both."
            )
        text = self._caption or ""
        return Item({"input": name, "text": text}, raw | {self._text.name: text}, place)

    def _document_item(self, path: str) -> Item:
        assert self._text is not None
        with self._opened(Path(path)) as file:
            return Item({"input": path}, {self._text.name: file.read(MAX_TEXT).strip()})

    def _read_arrays(self, path: str) -> Iterable[Item]:
        """Read one sample, or a stack of them."""
        assert self._array is not None
        name = self._array.name
        shape = self._array.shape
        if not path.lower().endswith(".npy"):
            raise InputError(
                f"Cannot use {path}: the run's own dataset did the preprocessing, so the model takes only ready "
                f"arrays, in .npy files, of shape {shape} or a stack of those."
            )
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            array = None
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InputError(f"Cannot read {path} as an array of numbers. Write it with numpy.save.")
        if shape is None or list(array.shape) == shape:
            return [Item({"input": path}, {name: array}, path)]
        if not array.ndim or list(array.shape[1:]) != shape:
            raise InputError(f"{path} has shape {list(array.shape)}. The model takes {shape}, or a stack of those.")
        return (Item({"input": f"{path}[{index}]"}, {name: row}, f"{path}[{index}]") for index, row in enumerate(array))

    def _read_text_file(self, path: Path) -> Iterator[Item]:
        """Read one input a line, unless the file starts as a table does."""
        with self._opened(path) as file:
            first_line = next((line for line in file if line.strip()), "")
            columns = list(spread_columns(self._trained_columns()).values())
            names = {name.casefold() for name in (*self._plain_columns().values(), *columns) if isinstance(name, str)}
            cells = {cell.strip(' "\n\ufeff').casefold() for cell in re.split("[,;\t]", first_line)}
            is_numbered = "\t" in first_line and any(isinstance(column, int) for column in columns)
            if names & cells or is_numbered or self._options.keys() - {"encoding", "root"}:
                yield from self._read_table(path, file.encoding)
            else:
                file.seek(0)
                yield from self._read_lines(file, path)

    def _read_lines(self, lines: Iterable[str], path: Path | None) -> Iterator[Item]:
        paths = ImagePaths(path, self._options.get("root")) if path else None
        has_warned = False
        for number, line in enumerate(lines, start=1):
            text = line.removeprefix("\ufeff").strip()
            if not text:
                continue
            place = f"{path or 'Standard input'}, line {number}"
            if self._file:
                yield self._file_item(text, self._find(paths, text), place)
            elif self._text:
                if not has_warned and _JSON_OBJECT.fullmatch(text):
                    log.warning(f"{place} looks like JSON, but is read as one text. Give rows in a .jsonl file.")
                    has_warned = True
                yield self.text_item(text, place)
            else:
                yield from self._read_file(text)

    def _read_table(self, path: Path, encoding: str | None = None) -> Iterator[Item]:
        own_rows = self._preprocessor.read_table(path, self._options)
        if own_rows is not None:
            for place, shown, raw in own_rows:
                yield Item(shown if isinstance(shown, dict) else {"input": shown}, raw, place)
            return
        paths = ImagePaths(path, self._options.get("root"))
        count = 0
        empty_texts = 0
        first_empty = ""
        for row in self._rows(path, encoding):
            count += 1
            item = self._row_item(row, path, paths)
            if self._text and not self._text.optional and item.raw[self._text.name] == "":
                empty_texts += 1
                first_empty = first_empty or row.place
            yield item
        if empty_texts:
            log.warning(f"{empty_texts:,} of the {count:,} rows have an empty text. The first is {first_empty}.")
        if not count:
            log.warning(f"{path} has no rows.")

    def _row_item(self, row: Row, table: Path, paths: ImagePaths) -> Item:
        raw: dict[str, Any] = {}
        shown: list[Any] = []
        if self._file:
            cell = row.cells[_key(self._file)]
            if isinstance(cell, list):
                raise InputError(f"{row.place}: the {self._file.name} must be one string, not a list.")
            shown.append(row.place if isinstance(cell, bytes) else cell)
            raw[self._file.name] = self._locate(cell.strip(), table, paths) if isinstance(cell, str) else cell
        if self._text:
            raw[self._text.name] = TextCells().read(row.cells, "", partial(getattr, row, "place"))
            shown.append(raw[self._text.name])
        return Item(dict(zip(("input", "text"), shown, strict=False)), raw, row.place)

    def _rows(self, path: Path, encoding: str | None) -> Iterator[Row]:
        """Find the columns by their names in training or by the fields' names; by numbers only if neither is there."""
        typed = {
            _key(field): self._options[f"{field.name}_column"]
            for field in self._fields
            if f"{field.name}_column" in self._options
        }
        trained = self._trained_columns() | typed
        plain = self._plain_columns() | typed
        is_numbered = any(isinstance(column, int) for column in self._trained_columns().values())
        header = self._options.get("header")
        if plain == trained or header is False:
            attempts = [trained]
        else:
            attempts = [plain, trained] if is_numbered else [trained, plain]
        failures = []
        for columns in attempts:
            encoding = encoding or self._options.get("encoding")
            rows = read_table(path, spread_columns(columns), (), header, encoding, self._options.get("delimiter"))
            try:
                first = next(rows, None)
            except MissingColumn as error:
                failures.append(error)
                continue
            return chain([first], rows) if first else iter(())
        raise failures[-1 if is_numbered else 0]

    def _trained_columns(self) -> dict[str, Any]:
        return {_key(field): field.name if field.column is None else field.column for field in self._fields}

    def _plain_columns(self) -> dict[str, Any]:
        return {_key(field): field.name for field in self._fields}

    def _locate(self, cell: str, table: Path, paths: ImagePaths) -> str | None:
        """Return the path of the file that a cell names, or None for an empty cell."""
        if not cell:
            return None
        candidates = [cell, *self._preprocessor.file_candidates(cell, table)]
        return self._find(paths, next(filter(paths.spelling, candidates), cell))

    def _find(self, paths: ImagePaths | None, cell: str) -> str:
        path = paths.find(cell) if paths else cell
        self._refuse_output(path)
        return path

    def _refuse_output(self, path: str) -> None:
        output = self._output
        if output and os.path.exists(output) and os.path.exists(path) and output.samefile(path):  # noqa: PTH110
            raise InputError(f"--output {output} would overwrite an input. Choose another name.")

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with path.open(encoding=self._options.get("encoding") or encoding_of(path)) as file:
                yield file
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{path} mixes encodings. Save it as UTF-8, or set data.encoding.") from None


def field_of_kind(preprocessor: Preprocessor, *kinds: str) -> InputField | None:
    """Return the preprocessor's first field of one of these kinds."""
    return next((field for field in preprocessor.fields if field.kind in kinds), None)


def _key(field: InputField) -> str:
    """Return the field's key among a row's cells. The readers of tables know a text by the key `text`."""
    return "text" if field.kind == "text" else field.name


def _standard_input() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeError:
        raise InputError(f"Standard input is not in {sys.stdin.encoding}.") from None


def _is_meant_as_path(text: str) -> bool:
    """Return whether a text looks like a path: `reviews.csv` and `data/new` do, `10/10` and `and/or` do not."""
    if "\n" in text or len(text) > 1000 or "://" in text:
        return False
    folder = text.rstrip("/").rpartition("/")[0]
    one_word = not re.search(r"\s", text)
    if text.lower().endswith(_FILE_SUFFIXES):
        return len(text.rpartition("/")[2].split()) <= 4
    if one_word and re.search(r"^(\.{0,2}|~)/[\w.]|\w/$", text):
        return True
    return bool(folder.strip("./")) and os.path.isdir(folder)  # noqa: PTH112


def _nearest(path: str) -> str:
    """Return a sentence that suggests a similar name in the same folder, or an empty string."""
    folder, slash, name = path.rstrip("/").rpartition("/")
    try:
        names = os.listdir(folder or slash or ".")[:10_000]  # noqa: PTH208
    except (OSError, ValueError):
        return ""
    close = suggest(name, names, folder + slash)
    return f" {close}" if close.startswith("Did") else ""
