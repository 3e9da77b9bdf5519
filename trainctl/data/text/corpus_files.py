"""The texts of a corpus, read piece by piece: text files, a table of documents, or one of prompts and responses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.folders import find_files
from trainctl.data.io.tables import TABLE_SUFFIXES, Column, MissingColumn, Row, read_table
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError

_PIECE = 2**16  # characters
# Tokenizers start a new token after a lone line break, and at the space before a word.
_SEAMS = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))
_RESPONSES = ("response", "completion")


@dataclass(frozen=True)
class Layout:
    text_column: Column = "text"
    prompt_column: Column = "prompt"
    response_column: Column = "response"
    encoding: str | None = None
    delimiter: str | None = None


def files_of(path: Path, key: str) -> list[Path]:
    """The file itself, or a folder's `.txt` files."""
    if not path.exists():
        raise InputError(f"'{key}': {path} does not exist.")
    if not path.is_dir():
        return [path]
    if not (found := find_files(str(path), (".txt",))[0]):
        raise InputError(f"'{key}': {path} holds no .txt files.")
    return [Path(each) for each in found]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.suffix.lower() != ".txt"


def pair_columns(path: Path, layout: Layout) -> dict[str, Column] | None:
    """The columns of a table of prompts and responses, or None for anything else."""
    responses = _RESPONSES if layout.response_column == Layout.response_column else (layout.response_column,)
    for response in responses if is_table(path) else ():
        columns: dict[str, Column] = {"prompt": layout.prompt_column, "response": response}
        try:
            next(read_table(path, columns, encoding=layout.encoding, delimiter=layout.delimiter), None)
        except MissingColumn:
            if (layout.prompt_column, layout.response_column) != (Layout.prompt_column, Layout.response_column):
                raise
        else:
            return columns
    return None


def pairs(path: Path, columns: dict[str, Column], layout: Layout) -> Iterator[tuple[str, str]]:
    for row in read_table(path, columns, encoding=layout.encoding, delimiter=layout.delimiter):
        if not (response := _text(row, "response")).strip():
            raise InputError(f"{row.place}: the response is empty.")
        yield _text(row, "prompt"), response


def pieces(path: Path, layout: Layout) -> Iterator[tuple[str, bool]]:
    """Text in parts that tokenize as the whole would, each with whether it ends a document."""
    if not is_table(path):
        yield from _plain(path, layout.encoding)
        return
    try:
        rows = read_table(path, {"text": layout.text_column}, encoding=layout.encoding, delimiter=layout.delimiter)
        yield from ((text, True) for row in rows if (text := _text(row, "text")).strip())
    except MissingColumn as error:
        raise InputError(
            f"{error} For prompts and responses, set data.prompt_column and data.response_column."
        ) from None


def _plain(path: Path, encoding: str | None) -> Iterator[tuple[str, bool]]:
    try:
        with path.open(encoding=(encoding := encoding or encoding_of(path))) as file:
            text = file.read(_PIECE).removeprefix("\ufeff")
            while True:
                if "\0" in text:
                    raise InputError(f"{path} has zero bytes in it, so it is not plain text. Save it as UTF-8.")
                if not (more := file.read(_PIECE)):
                    break
                cut = next((found.end() for seam in _SEAMS if (found := seam.match(text))), len(text))
                yield text[:cut], False
                text = text[cut:] + more
        if text:
            yield text, True
    except LookupError:
        raise InputError(f"'data.encoding': there is no text encoding '{encoding}'. Try utf-8 or cp1252.") from None
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text. Save it as UTF-8, or set data.encoding.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {cause(error)}.") from None


def _text(row: Row, name: str) -> str:
    if not isinstance(cell := row.cells[name], str):
        raise InputError(f"{row.place}: the {name} must be one string, not a {type(cell).__name__}.")
    return cell.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
