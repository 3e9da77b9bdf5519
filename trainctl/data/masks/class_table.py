"""The table that names the values or the colours of masks, from a file or from the config."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.data.framed.files import child, read_lines
from trainctl.data.labelled.label_text import tidy
from trainctl.utils.errors import InputError

FILE_NAMES = (
    *("class_dict.csv", "labelmap.txt", "label_colors.txt", "classes.csv", "_classes.csv"),
    *("classes.txt", "class_names.txt", "labels.txt"),
)

_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?([eE]\+?\d{1,2})?")
_RGB = re.compile(r"[(\[]?([0-9]{1,3})[,\s]+([0-9]{1,3})[,\s]+([0-9]{1,3})[)\]]?")
_NUMBERS_FIRST = re.compile(r"((?:-?[0-9]+\s+)+)(\S.*)")
_NUMBERS_LAST = re.compile(r"(.*?\S)((?:\s+[0-9]+){3})")
_CHANNELS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_DELIMITERS = ("\t", ";", ":", ",")


class Row(NamedTuple):
    """A class, with the value and the colour that stand for it as far as the table gives them."""

    name: str
    value: int | None = None
    colour: str | None = None


def key_of(written: Any) -> str | None:
    """Return a mask's value as `7`, and a colour as `#ff8000`, from any usual spelling. Other text gives None."""
    text = str(written).strip()
    if _NUMBER.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    if _HEX.fullmatch(text):
        return text.lower()
    match = _RGB.fullmatch(text)
    channels = [int(channel) for channel in match.groups()] if match else []
    return f"#{bytes(channels).hex()}" if channels and max(channels) < 256 else None


def class_table(setting: Any, folders: Sequence[Path], encoding: str | None) -> list[Row]:
    """Return the table that `data.classes` gives, or else the first in one of `folders`, or else an empty one."""
    if isinstance(setting, Mapping):
        return [_config_row(written, name) for written, name in setting.items()]
    if isinstance(setting, list):
        return [Row(tidy(str(name))) for name in setting]
    path = setting or next(filter(None, (child(folder, *FILE_NAMES) for folder in folders)), None)
    return _read_table(Path(path), encoding) if path else []


def _config_row(written: Any, name: Any) -> Row:
    key = key_of(written)
    if key is None:
        raise InputError(f"'data.classes' maps a mask's value or colour to a name, as in 255: road, not '{written}'.")
    return Row(tidy(str(name)), colour=key) if key.startswith("#") else Row(tidy(str(name)), int(key))


def _read_table(path: Path, encoding: str | None) -> list[Row]:
    """Read one class a line: a name alone, or with a value, a colour or both. Headers and comments are passed over."""
    lines = {number: line for number, line in read_lines(path, encoding) if _has_content(line)}
    cells = {number: [cell.strip() for cell in _cells(line)] for number, line in lines.items()}
    first = next((number for number, row in cells.items() if len(row) > 1 and any(map(key_of, row))), None)
    if first is None:
        names = [tidy(line.strip('",;\t ')) for line in lines.values() if line != "__ignore__"]
        has_header = path.suffix.lower() == ".csv" and names and names[0].lower() in ("name", "class", "label")
        table = [Row(name) for name in names[1 if has_header else 0 :]]
    else:
        header = next((row for number, row in reversed(cells.items()) if number < first), [])
        table = [_row(row, header, f"{path}, line {number}") for number, row in cells.items() if number >= first]
    if not table:
        raise InputError(f"{path} names no class.")
    return table


def _has_content(line: str) -> bool:
    is_comment = line.startswith("#") and not _HEX.match(line)
    return not is_comment and bool(line.strip('",;\t '))


def _row(cells: list[str], header: list[str], place: str) -> Row:
    """Tell a line's name, value and colour apart by their forms. The channels are in the order of `header`, if any."""
    titles = [_CHANNELS.get(title.lower()) for title in header]
    if {0, 1, 2} <= set(titles) and len(cells) >= len(titles):
        channels = [cells[titles.index(channel)] for channel in range(3)]
        cells = [*(cell for cell, title in zip(cells, titles, strict=False) if title is None), *channels]
    names = [cell for cell in cells if cell and key_of(cell) is None]
    keys = [key for key in map(key_of, cells) if key]
    if not names and all(cells) and len(keys) in (2, 4):  # a class that is named by a number
        names = [keys.pop(1 if len(keys) == 2 else 0)]
    numbers = [key for key in keys if not key.startswith("#")]
    colour = next((key for key in keys if key.startswith("#")), None)
    if len(numbers) >= 3 and (colour := key_of(",".join(numbers[-3:]))):
        del numbers[-3:]
    if not names or len(numbers) > 1 or not (numbers or colour):
        raise InputError(f"{place}: a class needs a name with a value or a colour, as in 'sky,0,0,255'.")
    return Row(tidy(names[0]), int(numbers[0]) if numbers else None, colour)


def _cells(line: str) -> list[str]:
    if match := _NUMBERS_FIRST.fullmatch(line):
        return [*match[1].split(), *match[2].split("\t")]
    if delimiter := next((delimiter for delimiter in _DELIMITERS if delimiter in line), None):
        return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
    match = _NUMBERS_LAST.fullmatch(line)
    return [match[1], *match[2].split()] if match else [line]
