"""The data module for images with boxes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.boxes.coco import coco_layout
from trainctl.data.boxes.objects import Objects, Role
from trainctl.data.boxes.voc import voc_layout
from trainctl.data.boxes.yolo import yolo_layout
from trainctl.data.framed.dataset import FramedDataset
from trainctl.data.framed.frame import Placement, Size
from trainctl.data.framed.module import FramedData
from trainctl.data.framed.samples import Checked, Layout, Listing
from trainctl.data.io.hashing import hash_bytes
from trainctl.data.labelled.label_text import natural_order
from trainctl.data.labelled.spellings import ClassIndex, Spellings, class_names
from trainctl.utils.errors import InputError, suggest

MAX_BOXES = 10_000
"""In one image."""

_COLUMNS = 6  # of a stored box: its corners, its class and its role
_DEFAULT_SIDES = (320, 640)
_SMALL_OBJECTS = 0.05  # the quantile of the objects' sizes that the default frame keeps visible
_VISIBLE_SIDE = 16  # pixels
_LEAST_VISIBLE = 0.25  # of a box's area, for it to be trained on after a crop
_OVERSHOOT = 1.0  # pixels, by which rounding may put a box outside its image


@dataclass(kw_only=True, eq=False)
class BoxFolder(FramedData):
    """Images with boxes, in the format of COCO, YOLO or Pascal VOC. The other keys are `FramedData`'s.

    A target has the `boxes` to train on, as corners in the frame, and their `labels`, from 0. Both are padded, and
    `count` says how many there are. `seed` is for the detector's own sampling. Outside training, `truth` has every box
    in the photo's pixels with its class and its `Role`, `truth_count` their number, and `position` the sample's place.

    Args:
        label_spellings: What to do with VOC's names that differ only in letter case, width or a final full stop. None
            refuses them.
    """

    label_spellings: Spellings | None = None

    preprocessing_type = "image_with_boxes"
    counted = "boxes"
    layouts = "YOLO's data.yaml, COCO's JSON files, or Pascal VOC's Annotations/ with JPEGImages/"

    def find_layout(self, path: Path) -> Layout:
        layouts = (find(path, self.encoding) for find in (yolo_layout, coco_layout, voc_layout))
        return next(filter(None, layouts), {})

    def describe_classes(self, train: Listing) -> DataInfo:
        counts = Counter(box.label for objects in train.annotations for box in objects.boxes)
        if not counts:
            raise InputError(f"{train.source} has no boxes to train on.")
        classes = train.classes or sorted(class_names(counts, self.label_spellings, train.source), key=natural_order)
        ids = train.category_ids or {name: index for index, name in enumerate(classes, start=1)}
        # torchvision's detectors have an output for the background.
        info = DataInfo(classes, len(classes) + 1, extra={"label_type": "boxes"})
        info.extra["category_ids"] = [ids[name] for name in classes]
        info.preprocessing = {"mean": [0.0] * 3, "std": [1.0] * 3}
        return info

    def checker(self, listing: Listing, info: DataInfo) -> Callable[[Any, str, Size], Checked]:
        classes = info.classes or []
        return partial(_check, classes, ClassIndex(classes))

    def default_long_side(self, train: FramedDataset) -> float:
        """Return the smallest side at which nearly all objects stay visible, within limits and the photos' own."""
        long_sides = train.photo_sizes().max(1)
        shares = []
        for index, long_side in zip(train.indices, long_sides, strict=True):
            rows = _rows(train.samples.annotations[index])
            shares.append(np.sqrt(_areas(rows[rows[:, 5] == Role.PLAIN, :4])) / long_side)
        objects = np.concatenate(shares)
        small = np.quantile(objects[objects > 0], _SMALL_OBJECTS) if objects.any() else 1.0
        needed = _VISIBLE_SIDE / small
        least, most = _DEFAULT_SIDES
        return float(min(most, max(needed, min(least, np.median(long_sides)))))

    @staticmethod
    def make_target(stored: bytes, placement: Placement, position: int | None) -> dict[str, Any]:
        rows = _rows(stored)
        plain = rows[rows[:, 5] == Role.PLAIN]
        moved = placement.boxes(_clipped(plain[:, :4], placement.photo))
        boxes = _clipped(moved, placement.frame).astype(np.float32)
        # A box that fills the frame stays, however much of it has been cropped.
        wanted = _LEAST_VISIBLE * np.minimum(_areas(moved), np.prod(placement.frame))
        kept = (_areas(boxes) > 0) & (_areas(boxes) >= wanted)
        target = {"boxes": boxes[kept], "labels": plain[kept, 4].astype(np.int64)}
        return target if position is None else target | {"truth": rows, "position": position}

    def collate_targets(self, targets: list[dict[str, Any]]) -> dict[str, Any]:
        def padded(name: str) -> torch.Tensor:
            return pad_sequence([torch.tensor(target[name]) for target in targets], batch_first=True)

        batch = {"boxes": padded("boxes"), "labels": padded("labels"), "count": [len(t["boxes"]) for t in targets]}
        if "truth" not in targets[0]:
            return batch
        counts = [len(target["truth"]) for target in targets]
        return batch | {"truth": padded("truth"), "truth_count": counts, "position": [t["position"] for t in targets]}

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        inputs, targets = super().transform(batch, draws)
        seeds = [0] * len(targets["count"])
        if draws is not None:
            seeds = (draws.named("sampling").uniform() * 2**24).long().tolist()
        return inputs, targets | {"seed": seeds}


def _check(classes: list[str], index_of: ClassIndex, objects: Objects, image: str, size: Size) -> Checked:
    """Turn an annotation into rows in the image's pixels. Boxes are stored as they are given, for scoring."""
    width, height = size
    if objects.size not in (None, size):
        assert objects.size is not None
        turned = " Its EXIF data may turn the image." if objects.size == size[::-1] else ""
        raise InputError(
            f"{image} is {width}x{height}, but {objects.source} says {objects.size[0]}x{objects.size[1]}.{turned}"
        )
    if len(objects.boxes) > MAX_BOXES:
        raise InputError(f"{image} has {len(objects.boxes):,} boxes, and the limit is {MAX_BOXES:,}.")
    rows = np.empty((len(objects.boxes), _COLUMNS))
    for row, box in zip(rows, objects.boxes, strict=True):
        label = index_of.find(box.label)
        if label is None:
            hint = suggest(box.label, classes)
            raise InputError(f"{objects.source}: the training data has no class '{box.label[:60]}'. {hint}")
        row[:] = (*box.corners, label, box.role)
    corners = rows[:, :4]
    if objects.is_relative:
        corners *= (width, height, width, height)
    if (corners[:, 2:] < corners[:, :2]).any():
        raise InputError(f"{objects.source}: a box of {image} ends before it starts.")
    clipped = _clipped(corners, size)
    is_empty = _areas(clipped) == 0
    is_outside = (np.abs(clipped - corners) > _OVERSHOOT).any(1)
    warnings = []
    for index in np.flatnonzero(is_empty | is_outside).tolist():
        flaw = f"reaches outside the image, which is {width}x{height}" if is_outside[index] else "has no area"
        remedy = "leaves it out" if is_empty[index] else "cuts it to fit"
        written = ", ".join(f"{corner:.6g}" for corner in corners[index])
        warnings.append(f"{image}: the {objects.boxes[index].label} at [{written}] {flaw}, so training {remedy}.")
    remarks = [f"{image} has no objects."] if objects.source and not objects.boxes else []
    counts = Counter(rows[(rows[:, 5] == Role.PLAIN) & ~is_empty, 4].astype(int).tolist())
    stored = rows.tobytes()
    return Checked(stored, f"{hash_bytes(stored):x}", counts, warnings, remarks, objects.image_id)


def _rows(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored).reshape(-1, _COLUMNS)


def _clipped(corners: np.ndarray, size: Size) -> np.ndarray:
    return corners.clip(0, np.tile(size, 2))


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).prod(1)
