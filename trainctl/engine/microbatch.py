"""Splitting a batch into forward passes, and taking a failed attempt back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.core.batch import Batch, length, rows
from trainctl.core.task import Task


def split(batch: Batch, size: int | None) -> list[Batch]:
    """Parts of at most `size`. A last part of one sample borrows another, for BatchNorm's sake."""
    if size is None or (total := length(batch)) <= size:
        return [batch]
    edges = [*range(0, total, size), total]
    if size > 2 and total - edges[-2] == 1:
        edges[-2] -= 1
    return [rows(batch, start, stop) for start, stop in pairwise(edges)]


def batchnorms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def lone_sample(layers: list[_BatchNorm]) -> Iterator[None]:
    """A BatchNorm layer that gets one value per channel, and would raise, uses its running statistics instead."""
    switched = []

    def switch(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            layer.training = False
            switched.append(layer)

    hooks = [layer.register_forward_pre_hook(switch) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for layer in switched:
            layer.training = True


class Undo:
    """What forward passes change besides gradients: buffers, a task's carried state, and logged values."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._owners = [(module, name) for module in task.modules() for name, _ in module.named_buffers(recurse=False)]
        self._carries = type(task).get_extra_state is not nn.Module.get_extra_state
        self._buffers: list[torch.Tensor] = []
        self._carried: Any = None
        self._logged = 0

    def mark(self) -> None:
        buffers = [getattr(module, name) for module, name in self._owners]
        if [kept.shape for kept in self._buffers] != [buffer.shape for buffer in buffers]:
            self._buffers = [buffer.detach().clone() for buffer in buffers]
        elif buffers:
            with torch.no_grad():
                torch._foreach_copy_(self._buffers, buffers)
        self._carried = copy.deepcopy(self._task.get_extra_state()) if self._carries else None
        self._logged = len(self._task.averages.pending)

    def revert(self) -> None:
        for (module, name), kept in zip(self._owners, self._buffers, strict=True):
            getattr(module, name).data.copy_(kept)
        if self._carries:
            self._task.set_extra_state(copy.deepcopy(self._carried))
        del self._task.averages.pending[self._logged :]
