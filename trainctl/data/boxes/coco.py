"""COCO's format: one JSON file for each split."""

import json
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.data.boxes.objects import Box, Objects, Role, number, stated_size
from trainctl.data.framed.files import by_split, child, normalised, read_bytes, split_subfolders
from trainctl.data.framed.samples import Layout, Listing
from trainctl.data.io.folders import find_files, is_hidden, split_name
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.labelled.label_text import tidy
from trainctl.utils.errors import InputError, abridge

MAX_BYTES = 2_000_000_000
_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")
_PROBES = 20
_MOST_FILES = 30  # in a folder. With more, there is a file for each image, which is another format


def coco_layout(path: Path, encoding: str | None) -> Layout:
    """Return the splits of a COCO file, or of a folder that has such files in `annotations/` or in its splits."""
    if not path.is_dir():
        if path.suffix.lower() != ".json":
            return {}
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
        return {"train": partial(_list, path, root, _split_of(path), encoding)}
    folders = [child(path, "annotations"), path, *split_subfolders(path).values()]
    files = [file for folder in folders if folder for file in _json_files(folder)]
    splits = by_split((_split_of(file, path), file) for file in files)
    if not splits and len(files) > 1:
        names = abridge(file.name for file in files)
        raise InputError(
            f"{path} has several COCO files ({names}), and none is named as a split. Name one as the root."
        )
    chosen = splits or dict(zip(["train"], files, strict=False))
    return {split: partial(_list, file, path, split, encoding) for split, file in chosen.items()}


def _json_files(folder: Path) -> list[Path]:
    """Return the JSON files in a folder that may be annotations for detection."""
    files = [file for file in sorted(folder.glob("*.[jJ][sS][oO][nN]")) if not is_hidden(file.name)]
    files = [file for file in files if not file.name.lower().startswith(_OTHER_TASKS)]
    return [file for file in files if _mentions_images(file)] if len(files) <= _MOST_FILES else []


def _mentions_images(file: Path) -> bool:
    """Return whether a file starts as a COCO file does or is broken, so that results and reports may lie beside."""
    try:
        with file.open("rb") as stream:
            start = stream.read(1 << 20).replace(b"\0", b"")
    except OSError:
        return True  # reading it will say why
    is_cut_short = not start.strip() or (len(start) < 1 << 20 and start.count(b"{") > start.count(b"}"))
    return is_cut_short or re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start) is not None


def _split_of(file: Path, root: Path | None = None) -> str | None:
    """Return the split that a file's name has in it, or else its folder's name within `root`."""
    words = re.findall("[a-z]+", file.stem.lower())
    if file.parent != root:
        words += re.findall("[a-z]+", file.parent.name.lower())
    return next(filter(None, map(split_name, words)), None)


def _list(file: Path, root: Path, split: str | None, encoding: str | None) -> Listing:
    contents = read_bytes(file, MAX_BYTES)
    try:
        document = json.loads(contents.decode(encoding).removeprefix("\ufeff") if encoding else contents)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Cannot read {file}: {error}. Save it as UTF-8, or set data.encoding.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    del contents
    try:
        return _listing(document, file, root, split)
    except KeyError as error:
        raise InputError(f"{file} is not in COCO's format: the key {error} is missing.") from None
    except (TypeError, AttributeError):
        raise InputError(
            f"{file} is not in COCO's format, in which images, annotations and categories are lists of objects."
        ) from None


def _listing(document: Any, file: Path, root: Path, split: str | None) -> Listing:
    entries = document["images"]
    annotations = document.get("annotations") or []
    categories = _categories(document["categories"], annotations, file)
    ids = {name: category_id for category_id, name in reversed(categories.values())}
    listing = Listing(
        file, root, classes=list(dict.fromkeys(name for _, name in categories.values())), category_ids=ids
    )
    if not annotations:
        listing.unannotated = [entry["file_name"] for entry in entries]
        return listing
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[str(annotation["image_id"])].append(annotation)
    known = {str(entry["id"]) for entry in entries}
    if len(known) < len(entries):
        raise InputError(f"{file} gives several images the same id, so their boxes cannot be told apart.")
    listing.faults += [f"{file} has boxes for image {key}, but no such image." for key in by_image if key not in known]
    paths, keeps_folders = _image_folder([entry["file_name"] for entry in entries[:_PROBES]], file, root, split)
    for entry in sorted(entries, key=lambda entry: normalised(entry["file_name"])):
        name = entry["file_name"] if keeps_folders else _base_name(entry["file_name"])
        try:
            boxes = [_box(annotation, categories, file) for annotation in by_image[str(entry["id"])]]
        except InputError as fault:
            listing.faults.append(str(fault))
            continue
        size = stated_size(entry.get("width"), entry.get("height"))
        listing.add(paths.find(name), Objects(str(file), boxes, size, image_id=entry["id"]))
    if split is None or Path(paths.folder) in _own_folders(file, root, split):
        listed = set(map(os.path.normpath, listing.images))
        listing.unannotated = [path for path in find_files(paths.folder)[0] if os.path.normpath(path) not in listed]
    return listing


def _categories(categories: list[Any], annotations: list[Any], file: Path) -> dict[str, tuple[Any, str]]:
    """Return each category's id and name, in order and by its id as text. Roboflow's unused parent is left out."""
    used = {str(annotation["category_id"]) for annotation in annotations}
    kept = {}
    for category in sorted(categories, key=lambda category: (len(str(category["id"])), str(category["id"]))):
        key = str(category["id"])
        if key in kept:
            raise InputError(f"{file} has two categories with the id {key}.")
        is_parent = key == "0" and any(
            other is not category and other.get("supercategory") == category["name"] for other in categories
        )
        if key in used or not is_parent:
            kept[key] = (category["id"], tidy(str(category["name"])))
    return kept


def _box(annotation: Any, categories: dict[str, tuple[Any, str]], file: Path) -> Box:
    place = f"{file}, annotation {annotation.get('id', 'without an id')}"
    category = categories.get(str(annotation["category_id"]))
    if category is None:
        raise InputError(f"{place}: there is no category {annotation['category_id']}.")
    box = annotation.get("bbox")
    if not isinstance(box, list) or len(box) != 4:
        raise InputError(f"{place}: 'bbox' must be [x, y, width, height].")
    left, top, width, height = (number(value, place) for value in box)
    role = Role.CROWD if number(annotation.get("iscrowd") or 0, place) else Role.PLAIN
    return Box(category[1], (left, top, left + width, top + height), role)


def _own_folders(file: Path, root: Path, split: str) -> list[Path]:
    """Return the folders that would hold the images of this split alone."""
    parents = [root, child(root, "images") or root]
    named = [child(parent, file.stem.rpartition("_")[2]) for parent in parents]
    found = [split_subfolders(parent).get(split) for parent in parents]
    return [own for folder in (*named, *found) if folder for own in (folder, folder / "images", folder / "data")]


def _image_folder(names: list[str], file: Path, root: Path, split: str | None) -> tuple[ImagePaths, bool]:
    """Find the folder that has most of these images, and whether the folders in their names are of use there."""
    shared = [parent / name for parent in (file.parent, root) for name in ("", "images", "data", "JPEGImages")]
    folders = [*(_own_folders(file, root, split) if split else ()), *shared]
    candidates = [(ImagePaths(file, folder), keeps_folders) for keeps_folders in (True, False) for folder in folders]

    def found(candidate: tuple[ImagePaths, bool]) -> int:
        paths, keeps_folders = candidate
        return sum(paths.spelling(name if keeps_folders else _base_name(name)) is not None for name in names)

    best = max(candidates, key=found)
    if names and not found(best):
        raise InputError(
            f"Cannot find the images of {file}, such as {names[0]}. Put them in {root / (split or 'images')}."
        )
    return best


def _base_name(name: str) -> str:
    """Return a file's name without its folders, which may be those of another machine."""
    return name.replace("\\", "/").rpartition("/")[2]
