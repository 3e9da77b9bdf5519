"""Pairs in a table, with labels or without."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.data.datasets.table import ImageColumnRules, TableOptions
from trainctl.data.image_text.module import ImageTextData, PairDataset
from trainctl.data.image_text.no_labels import NoLabels
from trainctl.data.io.tables import Column
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples, Source
from trainctl.utils.errors import InputError

_NEGATIVE_CANDIDATES = 20  # samples tried in search of a text that is not an image's own


class _PretrainingDataset(PairDataset):
    """Pairs for pre-training.

    In place of a label, an item has the tokens of a text that is not the image's, whether one was found, and a seed.
    """

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        sample, _ = super().__getitem__(position)
        candidates = np.random.randint(len(self), size=_NEGATIVE_CANDIDATES).tolist()
        wrong_text = next((self.text(other) for other in candidates if self._is_negative(position, other)), "")
        return sample, (self.preprocessor.texts.tokens(wrong_text), bool(wrong_text), np.random.randint(2**31))

    def _is_negative(self, position: int, other: int) -> bool:
        """Return whether the sample at `other` has another image and another text, which is not empty.

        An image may have several captions, and several images the same caption.
        """
        image = self.samples.names[int(self.indices[position])]
        other_image = self.samples.names[int(self.indices[other])]
        return image != other_image and self.text(other) not in ("", self.text(position))


@dataclass(kw_only=True, eq=False)
class ImageTextTable(TableOptions, ImageTextData):
    """Pairs of an image and a text in a table, where an empty cell is a missing image or text.

    It also takes the keys of `TableOptions` and `ImageTextData`.

    Args:
        label_column: The label's column, or a column for each class or number. None makes the pairs for pre-training.
        image_column: The column of the images' paths. In a Parquet file it may hold the images themselves.
        text_column: The one column of the texts.
        root: The folder that the paths start from. None is the table's folder.
    """

    label_column: Column | list[Column] | None = "label"  # type: ignore[assignment]
    image_column: Column = "image"
    text_column: Column | list[Column] = "text"
    root: Path | str | None = None
    key_roles = KeyRoles(media_folders=True)

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        TableOptions.check_config(**options)
        ImageTextData.check_config(**options)

    def columns(self) -> dict[str, Any]:
        if isinstance(self.text_column, list):
            raise InputError("'data.text_column' must be one column here: an image goes with one text.")
        return {"image": self.image_column, "text": self.text_column}

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return self.table_sources(self.label_type, ImageColumnRules(self.root, self.skip_damaged, optional=True))

    def label_columns(self) -> dict[str, Column]:
        return {} if self.label_column is None else super().label_columns()

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        return NoLabels() if self.label_column is None else super().labels(train, trained)

    def split_type(self) -> type[PairDataset]:
        return _PretrainingDataset if self.label_column is None else PairDataset

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        if self.label_column is None and trained is None:
            self.info.extra["special_tokens"] = _special_tokens(self.info.preprocessing["tokenizer"])

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        if self.label_column is not None:
            return super().collate(samples)
        inputs, targets = zip(*samples, strict=True)
        wrong_texts, has_wrong, seeds = zip(*targets, strict=True)
        preprocessing = self.info.preprocessing
        extras = {
            "wrong_text": self._preprocessor.texts.pad(wrong_texts),
            "has_wrong": torch.tensor(has_wrong),
            "seeds": torch.tensor(seeds),
            "normalization": torch.tensor([[preprocessing["mean"], preprocessing["std"]]] * len(samples)),
        }
        return self._preprocessor.collate(inputs), extras


def _special_tokens(tokenizer: dict[str, Any]) -> dict[str, int]:
    """Return the ids of a stored tokenizer's special tokens, by their text."""
    if "definition" not in tokenizer:
        return {"<pad>": 0, "<unk>": 1}
    added_tokens = json.loads(tokenizer["definition"])["added_tokens"]
    return {token["content"]: token["id"] for token in added_tokens if token["special"]}
