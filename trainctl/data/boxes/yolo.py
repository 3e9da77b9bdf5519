"""YOLO's format: `data.yaml`, and one text file for each image. A `download` script in it is never run."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from trainctl.data.boxes.objects import Box, Objects, number
from trainctl.data.framed.files import child, normalised, read_lines, read_text, split_subfolders
from trainctl.data.framed.samples import Layout, Listing
from trainctl.data.io.folders import find_files, is_hidden, split_name
from trainctl.data.labelled.label_text import tidy
from trainctl.utils.errors import InputError

MAX_YAML_BYTES = 1_000_000
MAX_LABEL_BYTES = 10_000_000
_MAX_CLASSES = 100_000
_SUFFIXES = (".yaml", ".yml")
_NOTHING = ("", "null", "~", "None")
_LARGEST_FRACTION = 2  # a larger coordinate is in pixels


def yolo_layout(path: Path, encoding: str | None) -> Layout:
    """Return the splits of a `data.yaml`, of a folder with one, or of `images/`, `labels/` and `classes.txt`."""
    if path.is_dir():
        files = [
            file for file in sorted(path.iterdir()) if file.suffix.lower() in _SUFFIXES and not is_hidden(file.name)
        ]
        described = [file for file in files if _describes_data(read_text(file, encoding, MAX_YAML_BYTES))]
        file = child(path, "data.yaml", "data.yml", "dataset.yaml") or (described[0] if len(described) == 1 else None)
        return _described(file, encoding) if file else _undescribed(path, encoding)
    return _described(path, encoding) if path.suffix.lower() in _SUFFIXES else {}


def read_objects(path: Path, names: list[str], encoding: str | None, has_keypoints: bool) -> Objects:
    """Read one label file. A polygon gives its bounds, and a row that comes twice counts once.

    With `has_keypoints`, what follows a row's box is its keypoints, which are passed over.
    """
    boxes = []
    for line_number, line in read_lines(path, encoding, MAX_LABEL_BYTES):
        place = f"{path}, line {line_number}"
        index, *values = (number(cell, place) for cell in line.split())
        if not index.is_integer() or not 0 <= index < len(names):
            raise InputError(f"{place}: there is no class {index:g}. They run from 0 to {len(names) - 1}.")
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):  # the fifth is a confidence
            x, y, width, height = values[:4]
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            raise InputError(f"{place}: a row is a class and x, y, width, height, or a class and a polygon's points.")
        if max(corners) > _LARGEST_FRACTION:
            raise InputError(f"{place}: coordinates are fractions of the image's size, from 0 to 1.")
        boxes.append(Box(names[int(index)], corners))
    return Objects(str(path), list(dict.fromkeys(boxes)), is_relative=True)


def _describes_data(text: str) -> bool:
    """Return whether a YAML file has the keys of `data.yaml` at its top, as a tool's own config does not."""
    keys = {key.lower() for key in re.findall(r"^(\w+)\s*:", text, re.MULTILINE)}
    return "train" in keys and bool(keys & {"names", "nc"})


def _described(file: Path, encoding: str | None) -> Layout:
    try:
        # This loader builds only text, lists and dicts, so a class may be called `no`.
        document = yaml.load(read_text(file, encoding, MAX_YAML_BYTES).replace("\xa0", " "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(document, dict):
        raise InputError(f"{file} must have the keys train, val and names.")
    document = {key.strip().lower(): value for key, value in document.items() if value not in _NOTHING}
    names = _names(document, file)
    splits = {split: value for key, value in document.items() if (split := split_name(key)) in ("train", "val", "test")}
    if not splits:
        raise InputError(f"{file} must say where the images are, as in 'train: images/train'.")
    layout: Layout = {}
    for split, value in splits.items():
        entries = [value] if isinstance(value, str) else value
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{file}: '{split}' must be a folder, a list of folders or a file of paths.")
        places = [_locate(entry, file, document.get("path")) for entry in entries]
        if None in places and split == "test":  # Roboflow names one even if there is none
            continue
        if None in places:
            script = " trainctl does not run its download script." if "download" in document else ""
            raise InputError(f"{file}: cannot find its {split} images, '{entries[places.index(None)]}'.{script}")
        if places:
            layout[split] = partial(
                _list, list(filter(None, places)), file.parent, names, encoding, "kpt_shape" in document
            )
    return layout


def _undescribed(root: Path, encoding: str | None) -> Layout:
    """Find the layout that labelImg and Label Studio write."""
    images = child(root, "images")
    labels = child(root, "labels")
    classes = labels and (child(root, "classes.txt") or child(labels, "classes.txt"))
    if not images or not classes:
        return {}
    names = [tidy(line) for _, line in read_lines(classes, encoding)]
    folders = split_subfolders(images) or {"train": images}
    return {split: partial(_list, [folder], root, names, encoding, False) for split, folder in folders.items()}


def _names(document: dict[str, Any], file: Path) -> list[str]:
    names = document.get("names")
    count = document.get("nc")
    if count is not None and not (isinstance(count, str) and count.isdecimal() and 0 < float(count) <= _MAX_CLASSES):
        raise InputError(f"{file}: 'nc' must be the number of classes, at most {_MAX_CLASSES:,}.")
    if names is None and count is not None:
        return [str(index) for index in range(int(count))]
    if isinstance(names, Mapping):
        names = [names.get(str(index)) for index in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{file}: 'names' must list the classes, or map 0, 1, 2 and so on to them.")
    if count is not None and int(count) != len(names):
        raise InputError(f"{file}: 'nc' is {count}, but there are {len(names)} names.")
    return [tidy(name) for name in names]


def _locate(entry: str, file: Path, base: Any) -> Path | None:
    """Find a split's folder or list. Its path may be that of another machine, or start with a needless `../`."""
    written = Path(os.path.expanduser(entry.replace("\\", "/")))  # noqa: PTH111  (it never raises)
    tails = [Path(*written.parts[start:]) for start in range(1, len(written.parts) - 1)]
    local = [file.parent / tail for tail in tails]
    stated = [file.parent / base.replace("\\", "/") / written] if isinstance(base, str) else []
    is_outside = written.parts[:1] == ("..",)
    # The data set's own folder comes before one beside it, which may be another export's.
    candidates = [*stated, *(local[:1] if is_outside else ()), file.parent / written, *local]
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def _list(places: list[Path], root: Path, names: list[str], encoding: str | None, has_keypoints: bool) -> Listing:
    listing = Listing(places[0], root, classes=list(dict.fromkeys(names)))
    images = {image for place in places for image in _images(place, root, encoding)}
    folders: dict[Path, dict[str, Path]] = {}
    label_files = {
        image: _label_file(Path(image), folders) for image in sorted(images, key=lambda name: (normalised(name), name))
    }
    if not any(label_files.values()):
        listing.unannotated = list(label_files)
        return listing
    for image, file in label_files.items():
        if file is None:
            listing.add(image, Objects("", []))
            listing.warnings.append(f"{image} has no label file, so it is taken to have no objects.")
            continue
        try:
            listing.add(image, read_objects(file, names, encoding, has_keypoints))
        except InputError as fault:
            listing.faults.append(str(fault))
    return listing


def _images(place: Path, root: Path, encoding: str | None) -> list[str]:
    if place.is_dir():
        return find_files(place)[0]
    lines = [line for _, line in read_lines(place, encoding)]
    return [
        str(_locate(line, place, None) or _locate(line, root / place.name, None) or place.parent / line)
        for line in lines
    ]


def _label_file(image: Path, folders: dict[Path, dict[str, Path]]) -> Path | None:
    """Find an image's labels where its last `images` folder is `labels`, or else beside it. `folders` is a cache."""
    if image.parent not in folders:
        parent = next((parent for parent in image.parents if parent.name.lower() == "images"), None)
        labels = parent and child(parent.parent, "labels")
        mirrored = labels / image.parent.relative_to(parent) if parent and labels else image.parent
        files = [*image.parent.glob("*.[tT][xX][tT]"), *mirrored.glob("*.[tT][xX][tT]")]
        folders[image.parent] = {normalised(file.stem): file for file in files}
    return folders[image.parent].get(normalised(image.stem))
