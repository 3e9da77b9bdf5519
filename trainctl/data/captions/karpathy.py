"""The files in which Karpathy and Li (2015) split the captions of COCO and Flickr30k."""

from pathlib import Path
from typing import Any

from trainctl.data.image_text.annotated_samples import AnnotatedSamples, published_samples
from trainctl.data.image_text.annotations import Columns, cached_columns, listed_records
from trainctl.utils.errors import InputError

_SPLITS = {"train": "train", "restval": "train", "val": "val", "test": "test"}
_FIELDS = {"filename": str, "split": str, "sentences": list}
_IMAGE_FOLDERS = ("flickr30k-images", "flickr30k_images", "images")


class KarpathyFile:
    """One such file, which has all the splits.

    Args:
        path: The file.
        root: The folder that holds the images' folders.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self._root = root
        self._columns = cached_columns(path, _caption_columns)

    def splits(self) -> list[str]:
        """Return the splits that have images. `restval` is part of `train`."""
        return list(dict.fromkeys(self._columns["splits"]))

    def read(self, split: str, skips_absent: bool) -> AnnotatedSamples:
        """Return a sample for each caption of a split."""
        usual_folder = next((name for name in _IMAGE_FOLDERS if (self._root / name).is_dir()), "")
        rows: list[int] = []
        images: list[str] = []
        texts: list[str] = []
        entries = zip(*(self._columns[name] for name in ("splits", "folders", "names", "captions")), strict=True)
        for row, (own_split, folder, name, captions) in enumerate(entries, start=1):
            if own_split == split:
                rows += [row] * len(captions)
                images += ["/".join(filter(None, (folder or usual_folder, name)))] * len(captions)
                texts += captions
        return published_samples(self._path, self._root, rows, images, texts, [""] * len(rows), skips_absent)


def _caption_columns(path: Path) -> Columns:
    columns: Columns = {"splits": [], "folders": [], "names": [], "captions": []}
    for row, record in listed_records(path, "images", _FIELDS, _only_the_caption):
        place = f"{path}, row {row} of 'images'"
        captions = record["sentences"]
        split = _SPLITS.get(record["split"].lower())
        if split is None:
            raise InputError(f"{place}: 'split' must be one of {', '.join(_SPLITS)}, not '{record['split'][:40]}'.")
        if not captions or not all(type(caption) is str and caption.strip() for caption in captions):
            raise InputError(f"{place}: 'sentences' must list captions, each with its text as 'raw'.")
        name = record["filename"]
        coco_folder = name.split("_")[1] if name.startswith("COCO_") else ""
        columns["splits"].append(split)
        columns["folders"].append(str(record.get("filepath") or coco_folder))
        columns["names"].append(name)
        columns["captions"].append([caption.strip() for caption in captions])
    return columns


def _only_the_caption(record: dict[str, Any]) -> Any:
    """Reduce a sentence to its text, without its tokens."""
    return record.get("raw", record)
