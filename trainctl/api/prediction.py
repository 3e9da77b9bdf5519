"""The data module behind `Trainer.predict`."""

import copy
from typing import Any

from trainctl.api.data import as_dataset
from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.datasets.torch_dataset import TorchDataset


class Unlabelled(DataModule):
    """A data module that gives inputs without labels the form of a training batch. Its one split is `test`.

    Args:
        inputs: The samples to predict on. They may have labels.
        trained: The trainer's data module, if it has one.
        classes: The class names, used if there is no such module.
        batch_parts: How many parts a training batch has, or None if it is not a tuple. Missing parts become None.
    """

    collate_only_stacks = True

    def __init__(
        self, inputs: Any, trained: DataModule | None, classes: list[str] | None, batch_parts: int | None
    ) -> None:
        self.datasets = {"test": as_dataset(inputs, "inputs")}
        self._batch_parts = batch_parts
        self.info = copy.deepcopy(trained.info) if trained else DataInfo(classes)
        self._collate = trained.collate if isinstance(trained, TorchDataset) else super().collate

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        if isinstance(samples[0], tuple | list):
            return self._collate(samples)
        return self._collate([(sample, 0) for sample in samples])[0]  # as a pair, to be converted as in training

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        """Pad the batch with None to the number of parts that the task expects."""
        parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if self._batch_parts is None:
            return parts[0] if len(parts) == 1 else batch
        missing = self._batch_parts - len(parts)
        return (*parts, *[None] * missing) if missing > 0 else batch
