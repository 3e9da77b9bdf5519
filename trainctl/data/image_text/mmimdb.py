"""MM-IMDb (Arevalo et al., 2017): a poster, plots and genres for each film."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.json_files import read_json, read_splits
from trainctl.data.image_text.published import Collector, PublishedPairs
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.labels import Labels, MultiLabelEncoder
from trainctl.data.labelled.samples import Samples, Source
from trainctl.utils.errors import InputError

GENRES = [
    *("Drama", "Comedy", "Romance", "Thriller", "Crime", "Action", "Adventure", "Horror", "Documentary", "Mystery"),
    *("Sci-Fi", "Fantasy", "Family", "Biography", "War", "History", "Music", "Animation", "Musical", "Western"),
    *("Sport", "Short", "Film-Noir"),
]
_LAYOUT = "split.json, images/ID.jpeg and labels/ID.json"


@dataclass(kw_only=True, eq=False)
class MMIMDb(PublishedPairs):
    """MM-IMDb, with a sample for each plot and 23 genres as labels.

    The plots of a film lack the same modality, and stay on one side of a hold-out.
    It also takes the keys of `PublishedPairs`.

    Args:
        max_length: The most tokens of a plot. The rest is cut off.
    """

    max_length: PositiveInt = 1024

    def columns(self) -> dict[str, Any]:
        return {"image": "image", "text": "text"}

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        return super().labels(train, trained) if trained else MultiLabelEncoder(list(GENRES), None, False)

    def records(self, split: LabelledDataset) -> np.ndarray:
        return split.samples.groups.codes[split.indices]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        root = self.folder_with("split.json", _LAYOUT)
        return {name: partial(self._read, root, films) for name, films in read_splits(root / "split.json").items()}

    def _read(self, root: Path, films: list[str]) -> Samples:
        # The authors' own archive has both kinds of file in one folder.
        is_separated = (root / "labels").is_dir()
        label_folder = root / ("labels" if is_separated else "dataset")
        image_folder = root / ("images" if is_separated else "dataset")
        if not label_folder.is_dir():
            raise InputError(f"'data.root': {root} has no labels. It should hold {_LAYOUT}.")
        collector = Collector(image_folder, image_folder, self)
        for film in films:
            path = label_folder / f"{film}.json"
            content = read_json(path)
            genres = tuple(genre for genre in _strings(content, "genres", path) if genre in GENRES)
            for plot in _strings(content, "plot", path) or [""]:
                collector.add(genres, [f"{film}.jpeg", film], plot.strip(), f"film {film}", group=film)
        return collector.finish()


def _strings(content: dict[str, Any], key: str, path: Path) -> list[str]:
    """Return the string or strings under `key` of a film's file, as a list. Only `genres` is required."""
    if key == "genres" and key not in content:
        raise InputError(f"{path} has no 'genres'.")
    values = content.get(key) or []
    values = [values] if isinstance(values, str) else values
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise InputError(f"{path}: '{key}' must be a list of strings.")
    return values
