"""Finding images in folders."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
_SYSTEM = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
_SPLIT = re.compile(
    r"(?:(?P<train>train)(?:ing)?|(?P<val>val)(?:id|idation)?|(?P<test>test)(?:ing)?)(?:[_-](?P<name>\w+))?"
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM


def split_name(name: str) -> str | None:
    """`train`, `val`, `test`, `val_NAME` or `test_NAME`, for any usual spelling of them."""
    match = _SPLIT.fullmatch(name.lower())
    if match is None or (match["train"] and match["name"]):
        return None
    return (match["train"] or match["val"] or match["test"]) + (f"_{match['name']}" if match["name"] else "")


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(str(folder)) if entry.is_dir()]


def split_folders(root: Path) -> dict[str, Path]:
    """The splits that `root` has folders for. There are none if those are classes, as `train` may be beside `bus`."""
    named = [(split, folder) for folder in subfolders(root) if (split := split_name(folder.name))]
    if not any(subfolders(folder) for _, folder in named) and len(named) < len(subfolders(root)):
        return {}
    found: dict[str, Path] = {}
    for split, folder in sorted(named, key=lambda each: (each[0] != "train", each[0].startswith("test"))):
        if split in found:
            raise InputError(f"{root} has both {found[split].name}/ and {folder.name}/. Rename or remove one.")
        found[split] = folder
    return found


def find_files(folder: str | os.PathLike[str], suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> tuple[list[str], int]:
    """The images at any depth, in order, and the number of other files. Hidden and system files are neither."""
    others: Counter[str] = Counter()
    images = list(_walk(os.fspath(folder), suffixes, others))
    return images, others.total()


def class_images(folder: Path) -> Iterator[tuple[str, str]]:
    """The class and the path of each image in `folder`'s class folders, in order. It reports what it leaves out."""
    others: Counter[str] = Counter()
    empty, loose, found = [], [], False
    for entry in _entries(str(folder)):
        if entry.is_dir():
            name, path = entry.name.encode(errors="replace").decode(), None
            name = unicodedata.normalize("NFC", name)  # macOS stores an accent as a character of its own
            for path in _walk(entry.path, IMAGE_SUFFIXES, others, (str(folder.resolve()),)):
                yield name, path
            found |= path is not None
            empty += [name] * (path is None)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            loose.append(entry.name)
    kinds = abridge(f"{count:,} {suffix or 'without an extension'}" for suffix, count in others.most_common())
    if not found:
        hint = " Its images must be in one folder per class; for labels in a table, use data=image_table."
        rest = hint if loose else f" Its files are: {kinds}." if others else ""
        raise NoClassFolders(f"{folder} has no class folders with images in them.{rest}")
    if empty:
        log.warning(f"These class folders of {folder} hold no images, and are left out: {abridge(empty)}.")
    if loose:
        log.warning(f"These images in {folder} are in no class folder, and are left out: {abridge(loose, 3)}.")
    if others:
        log.warning(f"Files in {folder} that are not of an image type that can be read are left out: {kinds}.")


class NoClassFolders(InputError):
    """The folder may hold images, but none that has a class."""


def scan_classes(folder: Path) -> dict[str, list[str]]:
    """Image paths by class name."""
    found: dict[str, list[str]] = {}
    for name, path in class_images(folder):
        found.setdefault(name, []).append(path)
    return found


def _walk(folder: str, suffixes: tuple[str, ...], others: Counter[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, except back to a folder that is being read."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, suffixes, others, (*above, real))
        elif entry.name.lower().endswith(suffixes):
            yield entry.path
        else:
            others[Path(entry.name).suffix.lower()] += 1


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_hidden(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))
