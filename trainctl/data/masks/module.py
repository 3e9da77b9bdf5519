"""The data module for images with masks."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.schema import Range
from trainctl.data.framed.dataset import FramedDataset
from trainctl.data.framed.files import scan_files
from trainctl.data.framed.frame import Placement, Size
from trainctl.data.framed.module import FramedData
from trainctl.data.framed.samples import Checked, Layout, Listing
from trainctl.data.image.options import IMAGENET_STATISTICS
from trainctl.data.image.overlays import voc_colour
from trainctl.data.image.preprocessor import wanted_by
from trainctl.data.io.file_hashes import hash_files
from trainctl.data.masks.class_table import Row, class_table
from trainctl.data.masks.coding import Coding, VoidSetting, find_coding, keys_of
from trainctl.data.masks.layouts import find_mask_layout
from trainctl.data.masks.mask_files import MaskScan, read_mask, scan_mask
from trainctl.data.masks.preprocessor import VOID
from trainctl.utils.errors import InputError, abridge, suggest

_LARGEST_DEFAULT_SIDE = 512
_MANY_STRAYS = 5


class _Mask(NamedTuple):
    """A mask's path, the hash of its file, and its scan or else why it cannot be read."""

    path: str
    digest: int
    scan: MaskScan | str


@dataclass(kw_only=True, eq=False)
class MaskFolder(FramedData):
    """Images with a mask each: in `images/` and `masks/`, or in the layout of Pascal VOC or SegNet.

    A target has the `mask` in the frame, as uint8 class indices with 255 for void. Outside training it also has the
    `full_mask`, at the photo's own size and padded to the batch's largest. The other keys are `FramedData`'s.

    Args:
        classes: The names of the masks' values in order, a mapping from values or colours to names, or a file of
            either. None looks for such a file in `root`, and otherwise names each value by its number.
        void: The values, colours or classes that count in no loss and no score. `auto` finds them.
        threshold: Read each mask as binary: the foreground is where it is at least this bright.
    """

    classes: list[Any] | dict[Any, Any] | Path | str | None = None
    void: VoidSetting = "auto"
    threshold: Annotated[int, Range(1, 255)] | None = None
    key_roles = KeyRoles(fixed=("void",))

    preprocessing_type = "image_with_mask"
    counted = "pixels"
    layouts = "images/ with masks/, Pascal VOC's JPEGImages/ with SegmentationClass/, or train/ with trainannot/"

    def find_layout(self, path: Path) -> Layout:
        return {
            split: partial(self._scanned, listed) for split, listed in find_mask_layout(path, self.encoding).items()
        }

    def describe_classes(self, train: Listing) -> DataInfo:
        table = self._table(train)
        coding = self._find_coding(train, table)
        info = DataInfo(coding.classes, len(coding.classes), extra={"label_type": "masks"})
        info.extra["mask_coding"] = json.loads(json.dumps(asdict(coding) | {"table": table}))
        info.preprocessing = IMAGENET_STATISTICS | {"colours": _colours(coding, table, _scans(train))}
        return info

    def checker(self, listing: Listing, info: DataInfo) -> Callable[[Any, str, Size], Checked]:
        """Masks are read as in training, unless they come with another table. Its classes are then found by name."""
        classes = info.classes or []
        stored = info.extra["mask_coding"]
        coding = Coding(stored["reading"], stored["names"])
        table = self._table(listing)
        if table and [list(row) for row in table] != stored["table"]:
            coding = self._find_coding(listing, table)
        indices = {name: index for index, name in enumerate(classes)}
        for name in coding.classes:
            if name not in indices:
                raise InputError(f"{listing.source}: the training data has no class '{name}'. {suggest(name, classes)}")
        return partial(
            self._check, coding, {key: VOID if name is None else indices[name] for key, name in coding.names}
        )

    def default_long_side(self, train: FramedDataset) -> float:
        return min(_LARGEST_DEFAULT_SIDE, float(np.median(train.photo_sizes().max(1))))

    def adapt(self, model: nn.Module) -> None:
        if not self._is_trained and self.resumed is None:
            wanted = wanted_by(model, 3, keep_size=True)
            self.info.preprocessing |= {key: wanted[key] for key in ("mean", "std") if key in wanted}
            self._use_preprocessing()

    @staticmethod
    def make_target(stored: bytes, placement: Placement, position: int | None) -> dict[str, Any]:
        path, threshold, values, indices = json.loads(stored)
        pixels = read_mask(path, threshold)[0]
        if pixels.dtype == np.uint8:
            table = np.full(256, VOID, np.uint8)
            table[values] = indices
            classes = table[pixels]
        else:
            classes = np.array(indices, np.uint8).take(np.searchsorted(values, pixels), mode="clip")
        target = {"mask": placement.mask(classes, VOID)}
        return target if position is None else target | {"full_mask": classes}

    def collate_targets(self, targets: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: _stacked([target[name] for target in targets]) for name in targets[0]}

    def _scanned(self, list_split: Callable[[], Listing]) -> Listing:
        """List a split, with a `_Mask` in place of each mask's path."""
        listing = list_split()
        paths = listing.annotations
        hashes = hash_files(paths, f"{listing.source} masks")
        read = partial(scan_mask, threshold=self.threshold)
        scans = scan_files(read, paths, hashes, f"masks {self.threshold}", listing.source)
        listing.annotations = [
            _Mask(path, digest, scan if isinstance(scan, str) else MaskScan(*scan))
            for path, digest, scan in zip(paths, hashes.tolist(), scans, strict=True)
        ]
        return listing

    def _table(self, listing: Listing) -> list[Row]:
        return class_table(self.classes, listing.classes.folders, self.encoding)

    def _find_coding(self, listing: Listing, table: list[Row]) -> Coding:
        scans = _scans(listing)
        if not scans:
            raise InputError(f"No mask of {listing.source} can be read. {listing.annotations[0].scan}")
        return find_coding(scans, table, self.void, listing.classes.void, listing.source)

    def _check(self, coding: Coding, index_of: dict[str, int], mask: _Mask, image: str, size: Size) -> Checked:
        scan = mask.scan
        if isinstance(scan, str):
            raise InputError(scan)
        if tuple(scan.size) != size:
            turned = " Its EXIF data may turn the image." if tuple(scan.size) == size[::-1] else ""
            raise InputError(
                f"{mask.path} is {scan.size[0]}x{scan.size[1]}, but its image is {size[0]}x{size[1]}.{turned}"
            )
        keys = keys_of(scan, coding.reading)
        strays = [key for key in keys if key not in index_of]
        if strays or scan.distinct > len(keys):
            is_blurred = len(strays) > _MANY_STRAYS
            advice = (
                "For blurred binary masks set data.threshold=128" if is_blurred else "See data.classes and data.void"
            )
            raise InputError(f"{mask.path} has stray values, which are no class: {abridge(strays, 6)}. {advice}.")
        indices = [index_of[key] for key in keys]
        counts: Counter[int] = Counter()
        for index, count in zip(indices, scan.counts, strict=True):
            if index != VOID:
                counts[index] += count
        stored = json.dumps([mask.path, self.threshold, scan.values, indices]).encode()
        return Checked(stored, f"{mask.digest:x} {self.threshold} {indices}", counts)


def _scans(listing: Listing) -> list[MaskScan]:
    return [mask.scan for mask in listing.annotations if not isinstance(mask.scan, str)]


def _colours(coding: Coding, table: list[Row], scans: list[MaskScan]) -> list[list[int]]:
    """Return each class's colour: that of the table, else that of the masks' palette, else Pascal VOC's."""
    names = dict(coding.names)
    colours: dict[str | None, list[int]] = {}
    for scan in scans:
        if scan.kind == "palette":
            for key, colour in zip(keys_of(scan, coding.reading), scan.colours, strict=True):
                colours[names.get(key)] = list(colour.to_bytes(3, "big"))
    colours |= {row.name: list(bytes.fromhex(row.colour[1:])) for row in reversed(table) if row.colour}
    usual = [list(voc_colour(index)) for index in range(len(coding.classes))]
    own = [colours.get(name, fallback) for name, fallback in zip(coding.classes, usual, strict=True)]
    # A palette that is a ramp of greys shows every class as nearly black.
    return own if max(map(max, own)) > len(own) else usual


def _stacked(masks: list[np.ndarray]) -> torch.Tensor:
    """Stack masks of any sizes, with void to the right and below."""
    height, width = np.max([mask.shape for mask in masks], axis=0).tolist()
    stacked = np.full((len(masks), height, width), VOID, np.uint8)
    for row, mask in zip(stacked, masks, strict=True):
        row[: mask.shape[0], : mask.shape[1]] = mask
    return torch.from_numpy(stacked)
