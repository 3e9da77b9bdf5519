"""Parsing, cleaning and checking of labels as they are written in a table's cells."""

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
_OVERRIDE_HINT = "If they really are classes, set data.label_type=single."


def cells_of(raw: RawLabel) -> tuple[str, ...]:
    return (raw,) if isinstance(raw, str) else raw


def listed(raw: RawLabel, separator: str | None) -> list[str]:
    """Split a label into its cleaned, non-empty names. It may be a tuple, a delimited string or a list literal."""
    parts: Any = raw
    if isinstance(raw, str):
        parts = raw.split(separator) if separator else [raw]
        if raw.startswith("[") and raw.endswith("]"):  # a list, as pandas writes one into a CSV
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                parts = ast.literal_eval(re.sub(r"(?<=['\"\d])\s+(?=['\"])", ",", raw))
    names = [tidy(str(part)) for part in parts]
    return [name for name in names if name]


def tidy(name: str) -> str:
    """Remove the invisible differences from a name: surrounding or non-breaking spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", name.replace("\xa0", " ").strip().strip("\0\u200b"))


def natural_order(name: str) -> tuple[list[Any], str]:
    """Return a sort key that puts `s2` before `s10`."""
    parts = re.split(r"([0-9]{1,18})", name)  # the numbers are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def refuse_unlike_classes(train: Samples, names: list[str]) -> None:
    """Raise an error if the distinct labels `names` look like measurements, lists or free text instead of classes."""
    rows = len(train)
    prefix = f"The task is classification, but the labels in {train.source}"
    mostly_unique = rows >= 10 and len(names) > 0.8 * rows
    if all(map(is_plain_number, names)):
        fractions = [name for name in names if re.search(r"[.,]\d*[1-9]", name)]
        if mostly_unique or (fractions and len(names) > min(10, rows / 2)):
            example = (fractions or names)[0]
            raise InputError(
                f"{prefix} look like measurements, such as {example}. Use task=regression. {_OVERRIDE_HINT}"
            )
        return
    for separator in SEPARATORS:
        parts = {name: listed(name, separator) for name in names}
        part_counts = Counter(part for name_parts in parts.values() for part in set(name_parts))
        joined = [name for name, name_parts in parts.items() if len(name_parts) > 1]
        # The parts of a real list occur in other labels too.
        list_like = [name for name in joined if all(part_counts[part] > 1 for part in parts[name])]
        if joined and len(list_like) * 2 >= len(joined):
            raise InputError(
                f"{prefix} look like lists, such as '{list_like[0]}'. Use task=multilabel. {_OVERRIDE_HINT}"
            )
    if mostly_unique:
        raise InputError(
            f"{prefix} rarely repeat. One is '{names[0][:40]}'. Is data.label_column right? {_OVERRIDE_HINT}"
        )
