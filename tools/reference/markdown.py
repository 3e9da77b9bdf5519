"""Markdown that reads the same on a git host and in MkDocs."""

import re
from collections.abc import Iterable, Sequence

# Words that only code has: `_target_`, an override such as `task=regression`, a flag, or `${...}`.
_LOOKS_LIKE_CODE = re.compile(r"[\w.]*_target_(?:=[\w.]*\w)?|(?<![\w-])--[a-z][\w-]*|\w[\w.]*=[\w./-]*\w|\$\{[^}]*\}")
_CODE_SPAN = re.compile(r"(`[^`]+`)")
_ESCAPES = str.maketrans({"*": r"\*", "|": r"\|", "<": "&lt;", "$": "&#36;"})


def code(text: object) -> str:
    return f"`{text}`"


def inline(plain: str) -> str:
    """Turn a comment or a help text into one line of Markdown. Its own code spans are kept."""
    parts = _CODE_SPAN.split(" ".join(plain.split()))
    marked = "".join(part if part.startswith("`") else _LOOKS_LIKE_CODE.sub(r"`\g<0>`", part) for part in parts)
    return "".join(part if part.startswith("`") else part.translate(_ESCAPES) for part in _CODE_SPAN.split(marked))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or nothing if there are no rows."""
    lines = [f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in rows]
    if not lines:
        return ""
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"
