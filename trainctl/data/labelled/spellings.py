"""Labels that are spelled differently and may mean one class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from trainctl.utils.errors import InputError

Spellings = Literal["merge", "keep"]

_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")


def whole_number(name: str) -> str:
    """`1` for `1.0`, as pandas writes it in a column with gaps. Any other name stays, `007` and `1.10` too."""
    match = _WHOLE.fullmatch(name)
    return match[1] if match else name


def class_names(counts: Mapping[str, int], spellings: Spellings | None, source: object) -> set[str]:
    """Name the classes of a training split, from how often each label occurs in it."""
    all_whole = all(_WHOLE.fullmatch(name) for name in counts)
    named: dict[str, int] = {}
    for number, names in _grouped(counts, whole_number).items():
        # Beside 1.1, a lone 1.0 is a version, and keeps its spelling.
        named[number if all_whole or len(names) > 1 else names[0]] = sum(counts[name] for name in names)
    if spellings == "keep":
        return set(named)
    alike = list(_grouped(named, _loosely).values())
    clash = next((names for names in alike if len(names) > 1), None)
    if clash and spellings is None:
        raise InputError(
            f"{source} has both the labels '{clash[0]}' and '{clash[1]}'. If they are one class, set "
            "data.label_spellings=merge. If they are two, set data.label_spellings=keep."
        )
    return {max(sorted(names), key=named.__getitem__) for names in alike}


class ClassIndex:
    """Finds a label's class: by its spelling, or else by one that fits exactly one class."""

    def __init__(self, classes: list[str]) -> None:
        self._exact = {name: index for index, name in enumerate(classes)}
        self._alike = [(key, _grouped(classes, key)) for key in (whole_number, _loosely)]

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        for key, groups in self._alike:
            if len(fitting := groups.get(key(name), [])) == 1:
                return self._exact[fitting[0]]
        return None


def _loosely(name: str) -> str:
    """Without letter case, character width and a final full stop."""
    narrow = "".join(unicodedata.normalize("NFKC", each) if _is_wide_or_narrow(each) else each for each in name)
    folded = unicodedata.normalize("NFC", narrow).casefold()
    return whole_number(re.sub(r"(?<=[^.。])[.。]$", "", folded))


def _is_wide_or_narrow(character: str) -> bool:
    return unicodedata.decomposition(character).startswith(("<wide>", "<narrow>"))


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return dict(groups)
