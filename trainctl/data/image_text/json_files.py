"""The JSON files that come with the published data sets."""

import json
from pathlib import Path
from typing import Any

from trainctl.data.io.encoding import encoding_of
from trainctl.utils.errors import InputError, abridge

MAX_JSON = 100_000_000  # bytes


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, and raise `InputError` for any other."""
    try:
        if path.stat().st_size > MAX_JSON:
            raise InputError(f"{path} is larger than the limit of {MAX_JSON:,} bytes.")
        content = json.loads(path.read_text(encoding=encoding_of(path)).removeprefix("\ufeff"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_splits(path: Path) -> dict[str, list[str]]:
    """Read the names that a file lists under `train`, `val` (or `dev`) and `test`.

    A name that is trained on must be in no other split.
    """
    content = read_json(path)
    splits = {}
    if unknown := sorted(content.keys() - {"train", "val", "dev", "test"}):
        raise InputError(f"{path} has the split '{unknown[0]}'. Its keys must be train, val (or dev) and test.")
    for key, names in content.items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: '{key}' must be a list of names in quotes.")
        if names:
            splits["val" if key == "dev" else key] = list(dict.fromkeys(name.strip() for name in names))
    if "train" not in splits:
        raise InputError(f"{path} lists nothing under 'train'.")
    for other in ("val", "test"):
        if both := sorted(set(splits["train"]) & set(splits.get(other, ()))):
            raise InputError(f"{path} has these under both train and {other}: {abridge(both, 3)}.")
    return splits
