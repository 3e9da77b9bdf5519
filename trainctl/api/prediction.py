"""Predictions for samples that may have no labels."""

import copy
from typing import Any

import torch

from trainctl.api.data import as_dataset
from trainctl.core.batch import Batch, one_row_per_sample, to_device
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.state import State
from trainctl.core.task import Task
from trainctl.data.datasets.torch_dataset import TorchDataset
from trainctl.engine.setup import PreparedJob
from trainctl.utils.errors import InputError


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


def predict(prepared: PreparedJob, split: str, top_k: int) -> list[dict[str, Any]]:
    """A row for each sample of `split`, in order, on every rank."""
    state, strategy, rows = prepared.state, prepared.strategy, []
    if (answers := type(state.task).answer is not Task.answer) and strategy.sharded:
        raise InputError(
            f"{type(state.task).__name__} takes several passes for a prediction, which ranks that share a model "
            "cannot do apart. Use trainctl.load(RUN).predict."
        )
    state.task.eval()
    for number, share in enumerate(prepared.loaders.evaluation(split)):
        prepared.reseed("predict", number)
        own: list[dict[str, Any]] = []
        if share.batch is not None:
            batch = prepared.job.data.transform(to_device(share.batch, state.device), None)
            with torch.no_grad():
                own = _answer(state, batch, top_k) if answers else state.task.predict(state.try_forward(batch), top_k)
        elif strategy.sharded:
            state.try_forward(state.example)  # the other ranks need this one's shards
        rows += [row for rank in strategy.gather(own) for row in rank]
    return rows


def _answer(state: State, batch: Batch, top_k: int) -> list[dict[str, Any]]:
    with state.autocast():
        return state.task.answer(batch[0] if isinstance(batch, tuple | list) else batch, top_k)
