"""The data module of images with their captions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt
from trainctl.data.captions.dataset import CaptionDataset
from trainctl.data.captions.karpathy import KarpathyFile
from trainctl.data.image_text.annotated import AnnotatedImages
from trainctl.data.image_text.no_labels import NoLabels
from trainctl.data.image_text.preprocessor import CompletePairPreprocessor
from trainctl.data.io.tables import Column
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


@dataclass(kw_only=True, eq=False)
class Captions(AnnotatedImages):
    """Images with their captions, from Karpathy's JSON or from tables. A sample is an image with one caption.

    The second part of a batch has `false_captions` (`input_ids` and `attention_mask`, of shape (batch, count, length)),
    `has_false` (batch,), and as lists each sample's `split` and its `position` there.
    It also takes the keys of `AnnotatedImages`.

    Args:
        annotations: The name of Karpathy's file, which is in `root` or in its folder `karpathy`.
        false_captions: How many captions of other images each sample is given.
        val_images: The most images of a validation split that are ranked during training. None takes all.
    """

    annotations: str = "dataset_coco.json"
    false_captions: PositiveInt = 15
    val_images: PositiveInt | None = 200
    _preprocessor: CompletePairPreprocessor = field(init=False, repr=False)
    _holdout_rows: list[dict[str, Any]] = field(default_factory=list, init=False, repr=False)
    key_roles = KeyRoles(training_only=("val_images",))
    preprocessor_type = "image_caption"
    published_layout = "Karpathy's JSON file, as data.annotations names it, and the folders of its images"

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        AnnotatedImages.check_config(**options)
        if options.get("val_images") == 1:
            raise InputError("'data.val_images' must be at least 2, for there to be something to rank.")

    def published_sources(self, root: Path) -> dict[str, Source]:
        path = next(filter(Path.is_file, (root / "karpathy" / self.annotations, root / self.annotations)), None)
        if path is None:
            raise InputError(f"'data.root': {root} has no karpathy/{self.annotations}. A table goes in data.train.")
        file = KarpathyFile(path, root)
        return {split: partial(file.read, split, self.skip_damaged) for split in file.splits()}

    def label_columns(self) -> dict[str, Column]:
        return {}

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        return NoLabels("captions")

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        self.datasets = {
            name: CaptionDataset(split, name, self.false_captions) for name, split in self.datasets.items()
        }
        self._holdout_rows = list(super().holdout_rows())
        if "train" in self.datasets:
            # An image that was trained on flatters the recall, whichever captions it has here.
            images = {name: split.samples.image_hashes[split.indices] for name, split in self.datasets.items()}
            self.copies = find_copies(images)

    def adapt(self, model: nn.Module) -> None:
        """Also cut the validation splits to `val_images`. Their fingerprints stay those that `eval` will meet."""
        super().adapt(model)
        if self._trained or self.val_images is None:
            return
        for name in [name for name in self.datasets if name.startswith("val")]:
            split = self.datasets[name]
            hashes = split.samples.image_hashes[split.indices]
            images = np.unique(hashes)
            if len(images) > self.val_images:
                kept = hashes < images[self.val_images]
                self.datasets[name] = CaptionDataset(split.only(kept), name, self.false_captions)
                if name in self.copies:
                    self.copies = {**self.copies, name: self.copies[name][kept]}
                log.info(
                    f"During training, {name} is {self.val_images:,} of its {len(images):,} images with their "
                    f"{kept.sum():,} captions (data.val_images). `trainctl eval` ranks them all."
                )

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        inputs, targets = zip(*samples, strict=True)
        drawn, splits, positions = zip(*targets, strict=True)
        texts = [tokens for captions in drawn for tokens in captions or [[]] * self.false_captions]
        padded = self._preprocessor.texts.pad(texts)
        return self._preprocessor.collate(inputs), {
            "false_captions": {name: value.unflatten(0, (len(samples), -1)) for name, value in padded.items()},
            "has_false": torch.tensor([bool(captions) for captions in drawn]),
            "split": list(splits),
            "position": list(positions),
        }

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        return iter(self._holdout_rows)

    def report(self) -> list[str]:
        lines = [
            f"{name}: {len(np.unique(split.samples.image_hashes[split.indices])):,} different images"
            for name, split in self.datasets.items()
        ]
        return [*lines, *super().report()]
