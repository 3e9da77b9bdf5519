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
from trainctl.data.datasets.table import TableOptions
from trainctl.data.image_text.module import ImageTextData, PairDataset
from trainctl.data.io.tables import Column
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples
from trainctl.utils.errors import InputError

_TRIES = 20


class _NoLabels(Labels):
    def encode(self, samples: Samples) -> np.ndarray:
        return np.zeros(len(samples), dtype=np.int64)

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        return encoded

    def describe(self, train: np.ndarray) -> DataInfo:
        return DataInfo(extra={"label_type": "none"})

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        return [f"{name}: {len(rows):,} pairs, without labels" for name, rows in encoded.items()]


class _Unlabelled(PairDataset):
    """In place of a label, what pre-training needs: a text that is not the image's, and a seed of the sample's own."""

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        sample, _ = super().__getitem__(position)
        others = np.random.randint(len(self), size=_TRIES).tolist()
        wrong = next((self.text(other) for other in others if self._unrelated(position, other)), "")
        return sample, (self.preprocessor.texts.tokens(wrong), bool(wrong), np.random.randint(2**31))

    def _unrelated(self, position: int, other: int) -> bool:
        """An image may have several captions, and several images the same."""
        own, theirs = (self.samples.names[int(self.indices[each])] for each in (position, other))
        return own != theirs and self.text(other) not in ("", self.text(position))


@dataclass(kw_only=True, eq=False)
class ImageTextTable(TableOptions, ImageTextData):
    """An empty cell is a missing image or text. With no `label_column`, the pairs are for pre-training."""

    label_column: Column | list[Column] | None = "label"  # type: ignore[assignment]
    image_column: Column = "image"
    text_column: Column | list[Column] = "text"
    root: Path | str | None = None
    optional_images = True
    key_roles = KeyRoles(media_folders=True)

    @staticmethod
    def check_config(**options: Any) -> None:
        TableOptions.check_config(**options)
        ImageTextData.check_config(**options)

    def columns(self) -> dict[str, Any]:
        if isinstance(self.text_column, list):
            raise InputError("'data.text_column' must be one column here: an image goes with one text.")
        return {"image": self.image_column, "text": self.text_column}

    def label_columns(self) -> dict[str, Column]:
        return {} if self.label_column is None else super().label_columns()

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        return _NoLabels() if self.label_column is None else super().labels(train, trained)

    def split_type(self) -> type[PairDataset]:
        return _Unlabelled if self.label_column is None else PairDataset

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        if self.label_column is None and trained is None:
            self.info.extra["special_tokens"] = _special_tokens(self.info.preprocessing["tokenizer"])

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        if self.label_column is not None:
            return super().collate(samples)
        inputs, others = zip(*samples, strict=True)
        wrong, found, seeds = zip(*others, strict=True)
        extras = {
            "wrong_text": self._preprocessor.texts.pad(wrong),
            "has_wrong": torch.tensor(found),
            "seeds": torch.tensor(seeds),
        }
        return self._preprocessor.collate(inputs), extras


def _special_tokens(tokenizer: dict[str, Any]) -> dict[str, int]:
    if "definition" not in tokenizer:
        return {"<pad>": 0, "<unk>": 1}
    return {
        each["content"]: each["id"] for each in json.loads(tokenizer["definition"])["added_tokens"] if each["special"]
    }
