"""The files of NLVR2 (Suhr et al., 2019)."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trainctl.data.io.records import read_records
from trainctl.utils.errors import InputError

LAYOUT = "NLVR2's nlvr2/data/train.json and dev.json, with images/train/ and dev/"
PARTS = {"train": "train", "val": "dev", "test": "test1"}
CLASSES = ["False", "True"]

_IDENTIFIER = re.compile(r"(?P<pair>(?P<set>(?P<part>\w+)-\d+)-\d+)-(?P<sentence>\d+)")
_COLUMNS = ("identifier", "sentence", "label", "directory")


class Example(NamedTuple):
    """One line of a part's file.

    Attributes:
        row: Its number among the examples, from 1.
        identifier: Such as `dev-850-0-0`: the part, the set of images, the pair within it, and the sentence.
        left: The path of the left image, within the set's folder.
        right: Likewise.
        sentence: The statement about them.
        sentence_id: The identifier without the pair. A sentence is judged on up to four pairs.
        label: As written, or empty.
        directory: In `train`, the folder that the pair is in. Similar sets share one.
    """

    row: int
    identifier: str
    left: str
    right: str
    sentence: str
    sentence_id: str
    label: str
    directory: str


def part_file(root: Path, part: str) -> Path | None:
    """Return the file that lists a part, such as `dev`, or None if there is none."""
    return next(filter(Path.is_file, (root / folder / f"{part}.json" for folder in ("nlvr2/data", "data", ""))), None)


def root_of(path: Path) -> Path:
    """Return the set's folder, given the file that lists one of its parts."""
    parents = path.absolute().parents[:3]
    return next((folder for folder in parents if (folder / _image_folder(folder, path.stem)).is_dir()), path.parent)


def read_examples(path: Path, root: Path) -> Iterator[Example]:
    """Yield the examples of a part's file, which is in JSON Lines."""
    image_folder = cache(lambda part: _image_folder(root, part))
    seen = set()
    for row, (place, record) in enumerate(read_records(path, [_COLUMNS[:2]], _COLUMNS, None, None), start=1):
        identifier = str(record.get("identifier"))
        parts = _IDENTIFIER.fullmatch(identifier)
        if parts is None:
            raise InputError(f"{place} needs an 'identifier' such as dev-850-0-0.")
        if identifier in seen:
            raise InputError(f"{place} repeats the identifier {identifier}.")
        seen.add(identifier)
        sentence = record.get("sentence")
        if not isinstance(sentence, str) or not sentence.strip():
            raise InputError(f"{place} needs a 'sentence'.")
        label, directory = ("" if record.get(name) is None else str(record[name]) for name in ("label", "directory"))
        if label and label.capitalize() not in CLASSES:
            raise InputError(f"{place}: the label must be True or False, not '{label[:40]}'.")
        stem = "/".join(filter(None, (image_folder(parts["part"]), directory, parts["pair"])))
        sentence_id = f"{parts['set']}-{parts['sentence']}"
        yield Example(row, identifier, f"{stem}-img0.png", f"{stem}-img1.png", sentence, sentence_id, label, directory)


def _image_folder(root: Path, part: str) -> str:
    """The archive of `train` unpacks into `images/train`, and the others into a folder of their name."""
    return f"images/{part}" if (root / "images" / part).is_dir() else part
