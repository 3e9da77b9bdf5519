"""Matching of labels that are spelled differently but may mean one class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from trainctl.utils.errors import InputError

Spellings = Literal["merge", "keep"]

_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")


def whole_number(name: str) -> str:
    """Turn `1.0`, as pandas writes it in a column with gaps, into `1`. Keep any other name, even `007` and `1.10`."""
    match = _WHOLE.fullmatch(name)
    return match[1] if match else name


def class_names(counts: Mapping[str, int], spellings: Spellings | None, source: object) -> set[str]:
    """Return the class names of a training split.

    Args:
        counts: How often each label occurs in the split.
        spellings: For labels that differ only in letter case, character width or a final full stop: `merge` them
            under the commonest spelling, `keep` them apart, or None to refuse them.
        source: The split's folder or table, for the error message.
    """
    all_whole = all(_WHOLE.fullmatch(name) for name in counts)
    class_counts: dict[str, int] = {}
    for number, names in _grouped(counts, whole_number).items():
        # Beside 1.1, a lone 1.0 is a version, and keeps its spelling.
        class_name = number if all_whole or len(names) > 1 else names[0]
        class_counts[class_name] = sum(counts[name] for name in names)
    if spellings == "keep":
        return set(class_counts)
    similar = list(_grouped(class_counts, normalize_spelling).values())
    clash = next((names for names in similar if len(names) > 1), None)
    if clash and spellings is None:
        raise InputError(
            f"{source} has both the labels '{clash[0]}' and '{clash[1]}'. If they are one class, set "
            "data.label_spellings=merge. If they are two, set data.label_spellings=keep."
        )
    return {max(sorted(names), key=class_counts.__getitem__) for names in similar}


class ClassIndex:
    """A look-up from a label to its class index that tolerates other spellings."""

    def __init__(self, classes: list[str]) -> None:
        self._exact = {name: index for index, name in enumerate(classes)}
        self._similar = [(key, _grouped(classes, key)) for key in (whole_number, normalize_spelling)]

    def find(self, name: str) -> int | None:
        """Return the index of the class with this spelling, else of the only one with a similar spelling, else None."""
        if name in self._exact:
            return self._exact[name]
        for key, groups in self._similar:
            matches = groups.get(key(name), [])
            if len(matches) == 1:
                return self._exact[matches[0]]
        return None


def normalize_spelling(name: str) -> str:
    """Remove differences of letter case, character width and a final full stop."""
    narrow = "".join(unicodedata.normalize("NFKC", char) if _is_wide_or_narrow(char) else char for char in name)
    folded = unicodedata.normalize("NFC", narrow).casefold()
    return whole_number(re.sub(r"(?<=[^.。])[.。]$", "", folded))


def _is_wide_or_narrow(character: str) -> bool:
    return unicodedata.decomposition(character).startswith(("<wide>", "<narrow>"))


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return dict(groups)
