"""Finding images in class folders."""

import os
from pathlib import Path

from trainctl.core.errors import InputError, abridge
from trainctl.core.messages import log

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE"))


def split_folders(root: Path) -> dict[str, Path]:
    """`train`, `val` and `test`, as far as `root` has them, in any letter case."""
    return {
        _SPLITS[path.name.lower()]: path
        for path in sorted(root.iterdir())
        if path.name.lower() in _SPLITS and path.is_dir()
    }


def scan_classes(folder: Path) -> dict[str, list[str]]:
    """Image paths by class name, both sorted."""
    names = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_hidden(entry.name))
    found = {name: _images(folder / name) for name in names}
    if not any(found.values()):
        raise InputError(f"{folder} has no class folders with images in them.")
    if empty := [name for name, paths in found.items() if not paths]:
        log.warning(f"These class folders of {folder} hold no images, and are left out: {abridge(empty)}.")
    return {name: paths for name, paths in found.items() if paths}


def _images(folder: Path) -> list[str]:
    paths = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        paths += [f"{parent}/{name}" for name in files if name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(name)]
    return sorted(paths)
