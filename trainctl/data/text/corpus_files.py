"""Streaming readers of a corpus: text files, a table of documents, or a table of prompts and responses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.folders import find_files
from trainctl.data.io.tables import TABLE_SUFFIXES, Column, MissingColumn, Row, normalize_name, read_table
from trainctl.data.text.dialogues import with_input
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError

_PIECE = 2**16  # characters
# Tokenizers start a new token after a lone line break, and at the space before a word.
_TOKEN_BOUNDARIES = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))
_RESPONSE_NAMES = ("response", "completion")


@dataclass(frozen=True)
class Layout:
    """The options for reading a corpus's files. The fields' names and order are part of the token cache's key."""

    text_column: Column = "text"
    prompt_column: Column = "prompt"
    response_column: Column = "response"
    encoding: str | None = None
    delimiter: str | None = None


def files_of(path: Path, key: str) -> list[Path]:
    """Return the file itself, or a folder's `.txt` files. `key` names the option in error messages."""
    if not path.exists():
        raise InputError(f"'{key}': {path} does not exist.")
    if not path.is_dir():
        return [path]
    files = find_files(str(path), (".txt",))[0]
    if not files:
        raise InputError(f"'{key}': {path} holds no .txt files.")
    return [Path(file) for file in files]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.suffix.lower() != ".txt"


def pair_columns(path: Path, layout: Layout, reads_input: bool = True) -> dict[str, Column] | None:
    """Return the columns of a table of prompts and responses, or None for any other file.

    With `reads_input`, a prompt that is called `instruction` comes with Alpaca's `input`, if the table has that.
    """
    if not is_table(path):
        return None
    is_default = (layout.prompt_column, layout.response_column) == (Layout.prompt_column, Layout.response_column)
    responses = _RESPONSE_NAMES if layout.response_column == Layout.response_column else (layout.response_column,)
    attempts: list[dict[str, Column]] = [{"prompt": layout.prompt_column, "response": name} for name in responses]
    if reads_input and normalize_name(str(layout.prompt_column)) == "instruction":
        attempts = [columns | {"input": "input"} for columns in attempts] + attempts
    for columns in attempts:
        try:
            next(read_table(path, columns, encoding=layout.encoding, delimiter=layout.delimiter), None)
        except MissingColumn:
            if columns is attempts[-1] and not is_default:
                raise
        else:
            return columns
    return None


def pairs(path: Path, columns: dict[str, Column], layout: Layout) -> Iterator[tuple[str, str]]:
    """Yield each row's prompt and response. Refuse an empty response."""
    for row in read_table(path, columns, encoding=layout.encoding, delimiter=layout.delimiter):
        response = _text(row, "response")
        if not response.strip():
            raise InputError(f"{row.place}: the response is empty.")
        prompt = _text(row, "prompt")
        yield with_input(prompt, _text(row, "input")) if "input" in columns else prompt, response


def pieces(path: Path, layout: Layout) -> Iterator[tuple[str, bool]]:
    """Yield the text in pieces that tokenize as the whole would, each with whether it ends a document."""
    if not is_table(path):
        yield from _text_file_pieces(path, layout.encoding)
        return
    try:
        rows = read_table(path, {"text": layout.text_column}, encoding=layout.encoding, delimiter=layout.delimiter)
        for row in rows:
            text = _text(row, "text")
            if text.strip():
                yield text, True
    except MissingColumn as error:
        raise InputError(
            f"{error} For prompts and responses, set data.prompt_column and data.response_column. "
            "For dialogues, use +recipe=chat_sft."
        ) from None


def _text_file_pieces(path: Path, encoding: str | None) -> Iterator[tuple[str, bool]]:
    try:
        encoding = encoding or encoding_of(path)
        with path.open(encoding=encoding) as file:
            text = file.read(_PIECE).removeprefix("\ufeff")
            while True:
                if "\0" in text:
                    raise InputError(f"{path} has zero bytes in it, so it is not plain text. Save it as UTF-8.")
                more = file.read(_PIECE)
                if not more:
                    break
                cut = _last_token_boundary(text)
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


def _last_token_boundary(text: str) -> int:
    """Return the last position where cutting `text` does not change its tokens, or else its length."""
    for pattern in _TOKEN_BOUNDARIES:
        if match := pattern.match(text):
            return match.end()
    return len(text)


def _text(row: Row, name: str) -> str:
    cell = row.cells[name]
    if not isinstance(cell, str):
        raise InputError(f"{row.place}: the {name} must be one string, not a {type(cell).__name__}.")
    return cell.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
