"""Finding files, classes and splits in folders."""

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
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
_SPLIT = re.compile(
    r"(?:(?P<train>train)(?:ing)?|(?P<val>val)(?:id|idation)?|(?P<test>test)(?:ing)?)(?:[_-](?P<name>\w+))?"
)


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is hidden, or is one that the operating system or a tool made."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def split_name(name: str) -> str | None:
    """Return `train`, `val`, `test`, `val_NAME` or `test_NAME` for any usual spelling of them, and otherwise None."""
    match = _SPLIT.fullmatch(name.lower())
    if match is None or (match["train"] and match["name"]):
        return None
    kind = match["train"] or match["val"] or match["test"]
    return f"{kind}_{match['name']}" if match["name"] else kind


def subfolders(folder: Path) -> list[Path]:
    """Return the visible folders in `folder`, sorted by name."""
    return [folder / entry.name for entry in _entries(str(folder)) if entry.is_dir()]


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folders of `root` that are splits, by split name: training, then validation, then test.

    There are none if those folders are classes, as `train` may be beside `bus`.
    """
    folders = subfolders(root)
    candidates = []
    for folder in folders:
        if split := split_name(folder.name):
            candidates.append((split, folder))
    if not any(subfolders(folder) for _, folder in candidates) and len(candidates) < len(folders):
        return {}
    splits: dict[str, Path] = {}
    for split, folder in sorted(candidates, key=lambda pair: (pair[0] != "train", pair[0].startswith("test"))):
        if split in splits:
            raise InputError(f"{root} has both {splits[split].name}/ and {folder.name}/. Rename or remove one.")
        splits[split] = folder
    return splits


def find_files(folder: str | os.PathLike[str], suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> tuple[list[str], int]:
    """Return the paths of the files with these suffixes at any depth, in order, and the number of other files.

    Hidden and system files count as neither.
    """
    others: Counter[str] = Counter()
    paths = list(_walk(os.fspath(folder), suffixes, others))
    return paths, others.total()


def class_files(folder: Path, suffixes: tuple[str, ...], noun: str) -> Iterator[tuple[str, str]]:
    """Yield the class and the path of each file in `folder`'s class folders, in order, and report what is left out.

    Args:
        folder: Holds a folder for each class.
        suffixes: The endings of the files that are samples.
        noun: What to call such a file in a message.
    """
    suffixes = tuple(suffix.lower() for suffix in suffixes)
    others: Counter[str] = Counter()
    empty_classes = []
    loose_files = []
    found_any = False
    for entry in _entries(str(folder)):
        if entry.is_dir():
            # macOS stores an accent as a character of its own.
            name = unicodedata.normalize("NFC", entry.name.encode(errors="replace").decode())
            path = None
            for path in _walk(entry.path, suffixes, others, (str(folder.resolve()),)):
                yield name, path
            if path is None:
                empty_classes.append(name)
            else:
                found_any = True
        elif entry.name.lower().endswith(suffixes):
            loose_files.append(entry.name)

    nouns = "images" if noun == "image" else f"{' or '.join(suffixes)} {noun}s"
    kinds = abridge(f"{count:,} {suffix or 'without an extension'}" for suffix, count in others.most_common())
    if not found_any:
        hint = f" Its files are: {kinds}." if others else ""
        if loose_files:
            table = "; for labels in a table, use data=image_table" if noun == "image" else ""
            hint = f" Its {nouns} must be in one folder per class{table}."
        raise NoClassFolders(f"{folder} has no class folders with {nouns} in them.{hint}")
    if empty_classes:
        log.warning(f"These class folders of {folder} hold no {nouns}, and are left out: {abridge(empty_classes)}.")
    if loose_files:
        log.warning(f"These {nouns} in {folder} are in no class folder, and are left out: {abridge(loose_files, 3)}.")
    if others:
        wanted = "of an image type that can be read" if noun == "image" else nouns
        log.warning(f"Files in {folder} that are not {wanted} are left out: {kinds}.")


class NoClassFolders(InputError):
    """The error for a folder that has no sample inside a class folder, though it may have some outside."""


def scan_classes(folder: Path) -> dict[str, list[str]]:
    """Return the image paths in `folder`'s class folders, by class name."""
    paths_by_class: dict[str, list[str]] = {}
    for name, path in class_files(folder, IMAGE_SUFFIXES, "image"):
        paths_by_class.setdefault(name, []).append(path)
    return paths_by_class


def _walk(folder: str, suffixes: tuple[str, ...], others: Counter[str], parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of the files with these suffixes, and count the other files by suffix in `others`.

    Links are followed, except back to one of `parents`, the folders that are being read.
    """
    real_path = os.path.realpath(folder)
    if real_path in parents:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, suffixes, others, (*parents, real_path))
        elif entry.name.lower().endswith(suffixes):
            yield entry.path
        else:
            others[Path(entry.name).suffix.lower()] += 1


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Return a folder's visible entries, in an order that is the same on every system."""
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_hidden(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))
