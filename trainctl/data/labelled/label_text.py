"""Labels as people write them in cells: their spelling, their lists, and what they look like."""

import ast
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any

from trainctl.data.io.numerals import is_plain_number
from trainctl.data.labelled.samples import RawLabel, Samples
from trainctl.utils.errors import InputError

SEPARATORS = ("|", ";", ",")
_INSIST = "If they really are classes, set data.label_type=single."


def cells_of(raw: RawLabel) -> tuple[str, ...]:
    return (raw,) if isinstance(raw, str) else raw


def listed(raw: RawLabel, separator: str | None) -> list[str]:
    parts: Any = raw
    if isinstance(raw, str):
        parts = raw.split(separator) if separator else [raw]
        if raw.startswith("[") and raw.endswith("]"):  # a list, as pandas writes one into a CSV
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                parts = ast.literal_eval(re.sub(r"(?<=['\"\d])\s+(?=['\"])", ",", raw))
    return [name for part in parts if (name := tidy(str(part)))]


def tidy(name: str) -> str:
    """Without the differences that cannot be seen."""
    return unicodedata.normalize("NFC", name.replace("\xa0", " ").strip().strip("\0\u200b"))


def natural_order(name: str) -> tuple[list[Any], str]:
    """A key that puts `s2` before `s10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,18})", name))], name


def refuse_unlike_classes(train: Samples, names: list[str]) -> None:
    rows, start = len(train), f"The task is classification, but the labels in {train.source}"
    unique = rows >= 10 and len(names) > 0.8 * rows
    if all(map(is_plain_number, names)):
        fractions = [name for name in names if re.search(r"[.,]\d*[1-9]", name)]
        if unique or (fractions and len(names) > min(10, rows / 2)):
            example = (fractions or names)[0]
            raise InputError(f"{start} look like measurements, such as {example}. Use task=regression. {_INSIST}")
        return
    for mark in SEPARATORS:
        parts = {name: listed(name, mark) for name in names}
        seen = Counter(part for each in parts.values() for part in set(each))
        joined = [name for name, each in parts.items() if len(each) > 1]
        shared = [name for name in joined if all(seen[part] > 1 for part in parts[name])]
        if len(shared) * 2 >= len(joined) > 0:
            raise InputError(f"{start} look like lists, such as '{shared[0]}'. Use task=multilabel. {_INSIST}")
    if unique:
        raise InputError(f"{start} hardly repeat: '{names[0][:40]}' is one. Is data.label_column right? {_INSIST}")
