"""The location and size limits of cached downloads, tokens and decoded images."""

import os
from contextlib import suppress
from pathlib import Path

from trainctl.utils.errors import InputError


def cache_folder(name: str) -> Path:
    """Return the path of the subfolder `name` in trainctl's cache, without creating it."""
    if root := os.environ.get("TRAINCTL_CACHE"):
        return Path(root, name)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache, "trainctl", name)


def size_limit(variable: str, default_gb: float) -> float:
    """Return a cache's limit in bytes, from the environment variable that gives it in gigabytes."""
    gigabytes = os.environ.get(variable) or default_gb
    with suppress(ValueError):
        if float(gigabytes) >= 0:
            return float(gigabytes) * 1e9
    raise InputError(f"{variable} must be a number of gigabytes, such as 50, not '{gigabytes}'.")
