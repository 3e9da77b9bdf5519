"""The lists in `ImageSets/`, by which Pascal VOC's layout divides its images into splits."""

from collections.abc import Mapping
from pathlib import Path

from trainctl.data.framed.files import by_split, child, normalised, read_lines
from trainctl.data.io.folders import split_name
from trainctl.utils.errors import InputError

_SPLITS = ("train", "val", "test")


def split_lists(root: Path, kind: str) -> dict[str, Path]:
    """Return the list of each split in `root/ImageSets/KIND`. `trainval` is for training unless `train` is there."""
    sets = child(root, "ImageSets")
    folder = sets and child(sets, kind)
    if folder is None:
        return {}
    files = [(split_name(path.stem), path) for path in sorted(folder.iterdir()) if path.suffix.lower() == ".txt"]
    lists = by_split((split, path) for split, path in files if split in _SPLITS)
    if "train" not in lists and (whole := child(folder, "trainval.txt", "default.txt")):
        lists["train"] = whole
    return lists


def listed_keys(
    lists: Mapping[str, Path], split: str, images: Mapping[str, str], encoding: str | None
) -> tuple[list[str], list[str]]:
    """Return the keys among `images` that a split's list names, and a fault for each line that names no image.

    A training list without a name of its own, such as `trainval`, loses the images of the other lists.
    """
    path = lists[split]
    keys = set()
    faults = []
    lines = read_lines(path, encoding)
    if not lines and split != "test":
        raise InputError(f"{path} lists no image. Fill it or remove it.")
    for number, line in lines:
        name = normalised(line)
        spellings = (name, name.rpartition(".")[0], name.split()[0], Path(name.split()[0]).stem)
        key = next((spelling for spelling in spellings if spelling in images), None)
        if key is None:
            faults.append(f"{path}, line {number}: there is no image '{line[:100]}'.")
        else:
            keys.add(key)
    if split_name(path.stem) is None:
        for other in lists.keys() - {split}:
            keys -= set(listed_keys(lists, other, images, encoding)[0])
    return sorted(keys), faults
