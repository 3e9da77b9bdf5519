"""Predictions for samples that may have no labels."""

import copy
from typing import Any

from trainctl.api.data import as_dataset
from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.datasets.torch_dataset import TorchDataset


class Unlabelled(DataModule):
    """Gives bare inputs the form of a training batch of `width` parts, with None for each that is missing."""

    collate_only_stacks = True

    def __init__(self, inputs: Any, trained: DataModule | None, classes: list[str] | None, width: int | None) -> None:
        self.datasets, self._width = {"test": as_dataset(inputs, "inputs")}, width
        self.info = copy.deepcopy(trained.info) if trained else DataInfo(classes)
        self._collate = trained.collate if isinstance(trained, TorchDataset) else super().collate

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        if isinstance(samples[0], tuple | list):
            return self._collate(samples)
        return self._collate([(sample, 0) for sample in samples])[0]  # as a pair, to be converted as in training

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if self._width is None:
            return parts[0] if len(parts) == 1 else batch
        return batch if len(parts) >= self._width else (*parts, *[None] * (self._width - len(parts)))
