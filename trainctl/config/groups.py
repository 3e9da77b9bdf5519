"""The config groups, and where the bundled options are."""

from pathlib import Path
from typing import Any

Config = dict[str, Any]

SINGLE_GROUPS = ("task", "model", "data", "optimizer", "scheduler")
LIST_GROUPS = ("algorithm", "callback", "logger")
"""The groups that hold any number of named entries."""

TEXT_KEYS = ("name", "output_dir", "root", "dir")  # name=1.10 is not the number 1.1
TARGET = "_target_"


def bundled() -> Path:
    """Return the folder that holds the bundled `configs/` and `recipes/`.

    An editable install also has a frozen copy, so the checkout wins.
    """
    package = Path(__file__).parents[1]
    return package / "_bundled" if (package / "_bundled").is_dir() else package.parent


def flatten(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return a config's values by dotted key. A list is one value."""
    if not isinstance(node, dict) or not node:
        return {prefix: node}
    values: dict[str, Any] = {}
    for name, child in node.items():
        values |= flatten(child, f"{prefix}.{name}".lstrip("."))
    return values
