"""UPMC Food-101 (Wang et al., 2015), as Kaggle has it."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.json_files import read_json, read_splits
from trainctl.data.image_text.published import Collector, PublishedPairs
from trainctl.data.io.tables import Row, read_table
from trainctl.data.labelled.samples import Samples, Source
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_LAYOUT = "images/{train,test}/CLASS/*.jpg and texts/{train,test}_titles.csv"
_COLUMNS = {"image": 0, "text": 1, "label": 2}


@dataclass(kw_only=True, eq=False)
class UPMCFood101(PublishedPairs):
    """UPMC Food-101: photographs of dishes with the titles of their web pages.

    `split.json` and `class_idx.json` in the root, where present, give the splits and the order of the classes.
    It also takes the keys of `PublishedPairs`.

    Args:
        max_length: The most tokens of a title. The rest is cut off.
        encoding: The text encoding of the tables of titles. None detects it.
    """

    max_length: PositiveInt = 512
    encoding: str | None = None
    image_place = "../images/SPLIT/CLASS"

    def columns(self) -> dict[str, Any]:
        return {"image": 0, "text": 1}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        root = self.folder_with("texts", _LAYOUT)
        # A part is a published table with its image folder. The validation split comes from the part `train`.
        parts = [
            part for part in ("train", "test") if _table(root, part).exists() or (part == "train" and not evaluating)
        ]
        split_file = root / "split.json"
        names_by_split = read_splits(split_file) if split_file.exists() else dict.fromkeys(parts)

        @cache
        def rows_of(part: str) -> list[Row]:
            return list(read_table(_table(root, part), _COLUMNS, encoding=self.encoding))

        def read(split: str) -> Samples:
            part = "test" if split == "test" else "train"
            rows = _select_rows(rows_of(part), names_by_split[split], split, root)
            return self._samples(root, part, rows)

        return {split: partial(read, split) for split in names_by_split}

    def _samples(self, root: Path, part: str, rows: list[Row]) -> Samples:
        collector = Collector(_table(root, part), root / "images", self)
        classes = _read_classes(root / "class_idx.json")
        for row in rows:
            name, title, label = (str(row.cells[key]) for key in _COLUMNS)
            label = label or name.rpartition("_")[0]
            if classes and label not in classes:
                raise InputError(f"{row.place}: {root / 'class_idx.json'} has no class '{label}'.")
            collector.add(label, [f"{part}/{label}/{name}"] if name else [], title, row.place, row.line)
        return collector.finish(classes)


def _table(root: Path, part: str) -> Path:
    return root / "texts" / f"{part}_titles.csv"


def _select_rows(rows: list[Row], names: list[str] | None, split: str, root: Path) -> list[Row]:
    """Return the rows of the images in `names`, or all rows if it is None, and report names that have no row."""
    if names is None:
        return rows
    titled = {row.cells["image"] for row in rows}
    wanted = set(names)
    if untitled := [name for name in names if name not in titled]:
        message = (
            f"{len(untitled):,} of the {len(names):,} {split} names in {root / 'split.json'} have no row in texts/"
        )
        if len(untitled) == len(names):
            raise InputError(f"{message}. The first is '{untitled[0]}'.")
        log.warning(f"{message}, and are left out: {abridge(untitled, 3)}.")
    return [row for row in rows if row.cells["image"] in wanted]


def _read_classes(path: Path) -> list[str] | None:
    """Return the classes in the order of their numbers in the file, or None if there is no such file."""
    if not path.exists():
        return None
    indices = read_json(path)
    if not all(type(index) is int for index in indices.values()) or set(indices.values()) != set(range(len(indices))):
        raise InputError(f"{path} must give each class a number of its own, from 0 and without gaps.")
    return sorted(indices, key=indices.__getitem__)
