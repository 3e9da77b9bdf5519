"""The config groups, and where the bundled options are."""

from pathlib import Path
from typing import Any

from trainctl.utils.dotted_keys import flatten as flatten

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
