"""The location of cached downloads, tokens and decoded images."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Return the path of the subfolder `name` in trainctl's cache, without creating it."""
    if root := os.environ.get("TRAINCTL_CACHE"):
        return Path(root, name)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache, "trainctl", name)
