"""Where downloads, tokens and decoded images are kept."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    base = os.environ.get("TRAINCTL_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainctl"
    )
    return Path(base, name)
