"""Hateful Memes (Kiela et al., 2020)."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.published import Collector, PublishedPairs
from trainctl.data.io.tables import read_table
from trainctl.data.labelled.samples import Samples, Source
from trainctl.utils.errors import InputError

_CLASSES = {"0": "not_hateful", "1": "hateful"}
_LAYOUT = "img/, train.jsonl, dev.jsonl and test.jsonl"
_FILES = {
    "train": ("train",),
    "val": ("dev", "dev_seen"),
    "test": ("test_seen", "test"),  # the first release's test.jsonl has no labels
    "test_unseen": ("test_unseen",),
}


@dataclass(kw_only=True, eq=False)
class HatefulMemes(PublishedPairs):
    """Hateful Memes, with the classes `not_hateful` and `hateful`.

    It also takes the keys of `PublishedPairs`.

    Args:
        max_length: The most tokens of a meme's text. The rest is cut off.
    """

    max_length: PositiveInt = 128
    image_place = ".."

    def columns(self) -> dict[str, Any]:
        return {"image": "img", "text": "text"}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        folder = self.folder_with("train.jsonl", _LAYOUT)
        image_root = folder if (folder / "img").is_dir() else Path(self.root)
        sources: dict[str, Source] = {}
        for split, stems in _FILES.items():
            candidates = (folder / f"{stem}.jsonl" for stem in stems)
            if table := next(filter(Path.exists, candidates), None):
                sources[split] = partial(self._read, split, table, image_root)
        return sources

    def _read(self, split: str, table: Path, image_root: Path) -> Samples | None:
        """Read one split's table. Return None for a test table without labels."""
        is_test = split.startswith("test")
        collector = Collector(table, image_root, self)
        optional = ["label"] if is_test else []
        rows = list(read_table(table, self.columns() | {"label": "label"}, optional))
        if is_test and rows and not any(row.cells.get("label") for row in rows):
            return None
        for row in rows:
            image, text, label = (str(row.cells.get(key, "")) for key in ("image", "text", "label"))
            if label not in _CLASSES:
                raise InputError(f"{row.place}: the label must be 0 or 1, not '{label[:40]}'.")
            collector.add(_CLASSES[label], [image] if image else [], text, row.place, row.line)
        return collector.finish(list(_CLASSES.values()))
