"""Pascal VOC's format: one XML file for each image."""

from functools import partial
from pathlib import Path
from typing import Any

from trainctl.data.boxes.objects import Box, Objects, Role, number, stated_size
from trainctl.data.framed.files import by_pairing_key, child, read_bytes, read_text, split_subfolders
from trainctl.data.framed.samples import Layout, Listing
from trainctl.data.framed.voc_lists import listed_keys, split_lists
from trainctl.data.io.folders import find_files
from trainctl.data.labelled.label_text import tidy
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

MAX_BYTES = 10_000_000


def voc_layout(root: Path, encoding: str | None) -> Layout:
    """Return the splits of a folder with XML files in `Annotations/` or beside the images, or of its split folders."""
    if not root.is_dir():
        return {}
    if pair := _pair_in(root):
        if lists := split_lists(root, "Main"):
            return {split: partial(_list, root, *pair, encoding, lists, split) for split in lists}
        annotation_splits = split_subfolders(pair[1])
        pairs = {
            split: (folder, annotation_splits.get(split, folder)) for split, folder in split_subfolders(pair[0]).items()
        }
        pairs = pairs or {"train": pair}
    else:
        pairs = {split: pair for split, folder in split_subfolders(root).items() if (pair := _pair_in(folder))}
    return {split: partial(_list, root, *pair, encoding) for split, pair in pairs.items()}


def read_objects(path: Path, encoding: str | None) -> Objects:
    """Read one XML file. Entities are not expanded."""
    parser = require("defusedxml.ElementTree", "vision")
    try:
        # Without an encoding, the parser follows the file's own declaration.
        tree = parser.fromstring(read_text(path, encoding, MAX_BYTES) if encoding else read_bytes(path, MAX_BYTES))
    except (SyntaxError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None
    if tree.tag.lower() != "annotation":
        raise InputError(f"{path} is not in Pascal VOC's format: it starts with <{tree.tag[:40]}>, not <annotation>.")
    boxes = [_box(element, f"{path}, object {index}") for index, element in enumerate(tree.findall("object"), start=1)]
    return Objects(str(path), boxes, stated_size(tree.findtext("size/width"), tree.findtext("size/height")))


def _box(element: Any, place: str) -> Box:
    name = tidy(element.findtext("name") or "")
    if not name or element.find("bndbox") is None:
        raise InputError(f"{place} has no <{'bndbox' if name else 'name'}>.")
    tags = ("xmin", "ymin", "xmax", "ymax")
    left, top, right, bottom = (number(element.findtext(f"bndbox/{tag}", ""), f"{place}, <{tag}>") for tag in tags)
    # Pixels count from 1, and both ends are in the box. Many tools write 0 for the edge all the same.
    left, top = (start if 0 <= start < 1 else start - 1 for start in (left, top))
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Box(name, (left, top, right, bottom), Role.DIFFICULT if is_difficult else Role.PLAIN)


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    """Return the folders of the images and of the XML files."""
    images = child(folder, "JPEGImages", "images")
    annotations = child(folder, "Annotations", "labels", "xml") or images
    if images and annotations and any(annotations.rglob("*.[xX][mM][lL]")):
        return images, annotations
    return (folder, folder) if any(folder.glob("*.[xX][mM][lL]")) else None


def _list(
    root: Path,
    image_folder: Path,
    xml_folder: Path,
    encoding: str | None,
    lists: dict[str, Path] | None = None,
    split: str = "",
) -> Listing:
    require("defusedxml", "vision")  # now, or its absence would be a fault of every file
    images = by_pairing_key(find_files(image_folder)[0], image_folder)
    files = by_pairing_key(find_files(xml_folder, (".xml",))[0], xml_folder)
    listing = Listing(lists[split] if lists else image_folder, root)
    keys = sorted(images)
    if lists:
        keys, listing.faults = listed_keys(lists, split, images, encoding)
    else:
        listing.remarks += [
            f"{path} is the annotation of no image." for key, path in files.items() if key not in images
        ]
    for key in keys:
        if key not in files:
            listing.unannotated.append(images[key])
            continue
        try:
            listing.add(images[key], read_objects(Path(files[key]), encoding))
        except InputError as fault:
            listing.faults.append(str(fault))
    return listing
