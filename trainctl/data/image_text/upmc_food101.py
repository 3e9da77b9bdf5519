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
    """`split.json` and `class_idx.json` in the root, where present, give the splits and the order of the classes."""

    max_length: PositiveInt = 512
    encoding: str | None = None
    image_place = "../images/SPLIT/CLASS"

    def columns(self) -> dict[str, Any]:
        return {"image": 0, "text": 1}

    def sources(self, scoring: bool) -> dict[str, Source]:
        root = self.folder_with("texts", _LAYOUT)
        titles = cache(lambda part: list(read_table(_table(root, part), _COLUMNS, encoding=self.encoding)))
        parts = [part for part in ("train", "test") if _table(root, part).exists() or (part == "train" and not scoring)]
        listed = read_splits(root / "split.json") if (root / "split.json").exists() else dict.fromkeys(parts)

        def read(split: str) -> Samples:
            part = "test" if split == "test" else "train"
            return self._samples(root, part, _chosen(titles(part), listed[split], split, root))

        return {split: partial(read, split) for split in listed}

    def _samples(self, root: Path, part: str, rows: list[Row]) -> Samples:
        found, classes = Collector(_table(root, part), root / "images", self), _classes(root / "class_idx.json")
        for row in rows:
            name, title, label = (str(row.cells[key]) for key in _COLUMNS)
            label = label or name.rpartition("_")[0]
            if classes and label not in classes:
                raise InputError(f"{row.place}: {root / 'class_idx.json'} has no class '{label}'.")
            found.add(label, [f"{part}/{label}/{name}"] if name else [], title, row.place, row.line)
        return found.finish(classes)


def _table(root: Path, part: str) -> Path:
    return root / "texts" / f"{part}_titles.csv"


def _chosen(rows: list[Row], names: list[str] | None, split: str, root: Path) -> list[Row]:
    if names is None:
        return rows
    titled, wanted = {row.cells["image"] for row in rows}, set(names)
    if untitled := [name for name in names if name not in titled]:
        message = (
            f"{len(untitled):,} of the {len(names):,} {split} names in {root / 'split.json'} have no row in texts/"
        )
        if len(untitled) == len(names):
            raise InputError(f"{message}. The first is '{untitled[0]}'.")
        log.warning(f"{message}, and are left out: {abridge(untitled, 3)}.")
    return [row for row in rows if row.cells["image"] in wanted]


def _classes(path: Path) -> list[str] | None:
    if not path.exists():
        return None
    indices = read_json(path)
    if not all(type(index) is int for index in indices.values()) or set(indices.values()) != set(range(len(indices))):
        raise InputError(f"{path} must give each class a number of its own, from 0 and without gaps.")
    return sorted(indices, key=indices.__getitem__)
