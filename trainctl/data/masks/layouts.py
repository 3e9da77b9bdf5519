"""Recognising the folders in which segmentation data comes, and pairing each image with its mask."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trainctl.data.framed.files import by_pairing_key, by_split, child, split_subfolders
from trainctl.data.framed.samples import Layout, Listing
from trainctl.data.framed.voc_lists import listed_keys, split_lists
from trainctl.data.io.folders import find_files, split_name, subfolders
from trainctl.utils.errors import InputError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "JPEGImages")
_MASK_FOLDERS = ("masks", "mask", "SegmentationClass", "annotations", "labels", "label", "ann_dir", "gt")
_BESIDE_SPLIT = ("annot", "_masks", "_mask", "_labels", "_annotations")
_MASK_ENDING = re.compile(r"[_-](masks?|l|labels?|gt|seg|segmentation)$")
_SEGNET_VOID = 11


@dataclass
class ClassHints:
    """What a layout knows of its classes, as a `Listing`'s `classes`.

    Attributes:
        folders: Where a table of the classes may be.
        void: The value that is void by the layout's convention.
    """

    folders: list[Path] = field(default_factory=list)
    void: int | None = None


def find_mask_layout(root: Path, encoding: str | None) -> Layout:
    """Return the splits of the segmentation data in `root`, or none. A listing's annotations are its masks' paths."""
    if not root.is_dir():
        return {}
    lists = split_lists(root, "Segmentation")
    if lists and (pair := _pair_in(root)):
        return {split: partial(_list_voc, root, *pair, lists, split, encoding) for split in lists}
    pairs = _pairs_by_split(root)
    if not pairs:
        pair = _pair_in(root) or _beside(root) or _in_twin_folder(root) or _mixed(root)
        pairs = {"train": pair} if pair else {}
    return {split: partial(_list_folders, root, *pair) for split, pair in pairs.items()}


def _pairs_by_split(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """Return the folders of each split's images and masks. A split without masks has None for them."""
    if (pair := _pair_in(root)) and (image_splits := split_subfolders(pair[0])):
        mask_splits = split_subfolders(pair[1])
        return {split: (folder, mask_splits.get(split)) for split, folder in image_splits.items()}
    named = ((re.sub(r"_(images?|imgs?)$", "", folder.name.lower()), folder) for folder in subfolders(root))
    folders = by_split((split_name(name), folder) for name, folder in named if not name.endswith(_BESIDE_SPLIT))
    pairs = {split: _pair_in(folder) or _beside(folder) or _mixed(folder) for split, folder in folders.items()}
    if not any(pairs.values()):
        return {}
    return {split: pair or (folders[split], None) for split, pair in pairs.items()}


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    """Find `images/` and `masks/` in a folder."""
    images = child(folder, *_IMAGE_FOLDERS)
    masks = child(folder, *_MASK_FOLDERS)
    return (images, masks) if images and masks and images.is_dir() and masks.is_dir() else None


def _beside(folder: Path) -> tuple[Path, Path] | None:
    """Find the masks of `train/` in `trainannot/`, or those of `train_images/` in `train_masks/`."""
    stem = re.sub(r"(?i)_(images?|imgs?)$", "", folder.name)
    masks = child(folder.parent, *(stem + ending for ending in _BESIDE_SPLIT))
    return (folder, masks) if masks and masks.is_dir() else None


def _in_twin_folder(folder: Path) -> tuple[Path, Path] | None:
    """Find the masks of `images/val/` in `masks/val/`."""
    pair = _pair_in(folder.parent.parent)
    masks = child(pair[1], folder.name) if pair and pair[0] == folder.parent else None
    return (folder, masks) if masks else None


def _mixed(folder: Path) -> tuple[Path, Path] | None:
    """Find `x_mask.png` among the images, as Roboflow exports it."""
    return (folder, folder) if any(folder.glob("*_mask.*")) else None


def _list_folders(root: Path, image_folder: Path, mask_folder: Path | None) -> Listing:
    images, masks = _files(image_folder, mask_folder)
    void = _SEGNET_VOID if mask_folder and mask_folder.name.lower().endswith("annot") else None
    folders = [root, image_folder.parent, image_folder]
    if image_folder == root:  # one split of a data set, named by itself
        folders.append(root.parent.parent if _in_twin_folder(root) else root.parent)
    is_whole = image_folder.parent == root and image_folder.name.lower() in map(str.lower, _IMAGE_FOLDERS)
    listing = Listing(root if is_whole else image_folder, root, ClassHints(folders, void))
    _pair(listing, images, masks, images)
    listing.remarks += [f"{path} is the mask of no image." for key, path in masks.items() if key not in images]
    if images and masks and not listing.images:
        raise InputError(
            f"No mask in {mask_folder} is named as an image in {image_folder} is. The first of each are "
            f"{Path(next(iter(masks.values()))).name} and {Path(next(iter(images.values()))).name}."
        )
    return listing


def _list_voc(
    root: Path, image_folder: Path, mask_folder: Path, lists: dict[str, Path], split: str, encoding: str | None
) -> Listing:
    images, masks = _files(image_folder, mask_folder)
    listing = Listing(lists[split], root, ClassHints([root]))
    keys, listing.faults = listed_keys(lists, split, images, encoding)
    _pair(listing, images, masks, keys)
    return listing


def _files(image_folder: Path, mask_folder: Path | None) -> tuple[dict[str, str], dict[str, str]]:
    """Return the images and the masks, each by the pairing key of the image."""
    image_paths = find_files(image_folder)[0]
    mask_paths = find_files(mask_folder)[0] if mask_folder else []
    if mask_folder == image_folder:
        mask_paths = [path for path in image_paths if Path(path).stem.lower().endswith("_mask")]
        image_paths = [path for path in image_paths if not Path(path).stem.lower().endswith("_mask")]
    images = by_pairing_key(image_paths, image_folder)
    masks: dict[str, str] = {}
    for key, path in by_pairing_key(mask_paths, mask_folder or image_folder).items():
        spellings = (key, _MASK_ENDING.sub("", key), key.rpartition(".")[0])  # the last is for x.jpg.png
        key = next((spelling for spelling in spellings if spelling in images), key)
        if key in masks:
            raise InputError(f"Both {masks[key]} and {path} are the mask of {images[key]}. Remove one.")
        masks[key] = path
    return images, masks


def _pair(listing: Listing, images: dict[str, str], masks: dict[str, str], keys: Iterable[str]) -> None:
    for key in keys:
        if key in masks:
            listing.add(images[key], masks[key])
        else:
            listing.unannotated.append(images[key])
