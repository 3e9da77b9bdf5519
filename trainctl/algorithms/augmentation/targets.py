"""Targets as probabilities, which mixing and smoothing need."""

import torch
from torch import nn

from trainctl import tasks
from trainctl.algorithms.batches import try_batch
from trainctl.core.state import State
from trainctl.tasks.supervised.classification import IGNORED, Classification
from trainctl.utils.errors import InputError


class SoftTargets:
    """Gives targets the classes along dimension 1. It can be made only for a job whose loss takes such targets."""

    def __init__(self, state: State, name: str) -> None:
        task = state.task
        self.multi_label = not isinstance(task, Classification)
        if not isinstance(task, Classification | tasks.MultiLabel):
            raise InputError(f"{name} needs a classification or multi-label task, not {type(task).__name__}.")
        self.task = task
        needs = f"{name} needs a 'task.loss' that takes probabilities as targets"
        criterion = task.criterion
        if isinstance(criterion, nn.NLLLoss | nn.MultiMarginLoss | nn.MultiLabelMarginLoss) or task.loss_option(
            "ignore_index"
        ) not in (None, IGNORED):
            raise InputError(f"{needs}, which {criterion} cannot.")
        logits = state.try_forward(state.example)
        self._classes, self._ndim = logits.shape[1], logits.ndim
        if criterion is not None:
            try_batch(state, (state.example[0], self(state.example[1])), needs)

    def __call__(self, targets: torch.Tensor) -> torch.Tensor:
        """An ignored target becomes all zeros."""
        if self.multi_label or (targets.ndim == self._ndim and targets.shape[1] == self._classes):
            return targets.float()
        indices = targets.long() if targets.ndim == self._ndim else targets.long().unsqueeze(1)
        kept = indices != IGNORED
        if indices.device.type == "cpu" and len(strays := indices[kept & ((indices < 0) | (indices >= self._classes))]):
            raise InputError(
                f"A sample has the label {int(strays[0])}, but the {self._classes} classes are numbered from 0."
            )
        shape = (len(indices), self._classes, *indices.shape[2:])
        # Unlike one_hot, scatter checks the indices without reading them from the device.
        return torch.zeros(shape, device=targets.device).scatter_(1, indices * kept, kept.float())
