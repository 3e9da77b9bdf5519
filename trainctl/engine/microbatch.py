"""What every way of making a step's passes needs: care for BatchNorm, and taking a failed attempt back."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.core.averages import cheap
from trainctl.core.batch import Microbatch
from trainctl.core.task import Loss, Task
from trainctl.runtime.device import copy_all
from trainctl.utils.errors import InputError

_NOTHING = nullcontext()


class PeerOutOfMemory(Exception):
    """Another rank has reported that it ran out of memory on a microbatch of `size`."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def checked_loss(result: Loss) -> Loss:
    if not isinstance(result, tuple) or len(result) != 2 or result[0].ndim:
        raise InputError(
            "A task's or algorithm's loss must return trainctl.Loss(sum, count): a scalar tensor and how many it sums."
        )
    return Loss(result[0], cheap(result[1]))


def batchnorms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


class BatchNormGuard:
    """Gives the context for a pass on a microbatch that BatchNorm could not take: one sample, or padding of size 0."""

    def __init__(self, task: Task, synchronised: bool) -> None:
        self._layers = batchnorms(task)
        self._synchronised = synchronised

    def __call__(self, part: Microbatch) -> AbstractContextManager[None]:
        if part.size > 1 or not self._layers:
            return _NOTHING
        if self._synchronised:
            return _NOTHING if part.size else _without_samples(self._layers)
        return _lone_sample(self._layers)


@contextmanager
def _lone_sample(layers: list[_BatchNorm]) -> Iterator[None]:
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


@contextmanager
def _without_samples(layers: list[_BatchNorm]) -> Iterator[None]:
    """Synchronised layers take part in the exchange, forward and backward, but add no sample to the statistics."""
    withheld: list[torch.Tensor] = []

    def withhold(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        withheld.append(inputs[0])
        return inputs[0][:0]

    def stand_in(layer: nn.Module, inputs: Any, empty: torch.Tensor) -> torch.Tensor:
        return withheld.pop().tanh() + empty.sum()  # any bounded values will do, since their loss counts for nothing

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(withhold))
            hooks.enter_context(layer.register_forward_hook(stand_in))
        yield


class ForwardRollback:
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
            copy_all(self._buffers, buffers)
        self._carried = copy.deepcopy(self._task.get_extra_state()) if self._carries else None
        self._logged = len(self._task.averages.pending)

    def revert(self) -> None:
        self.revert_state()
        del self._task.averages.pending[self._logged :]

    def revert_state(self) -> None:
        """Revert all but the logged values."""
        for (module, name), kept in zip(self._owners, self._buffers, strict=True):
            buffer = getattr(module, name)
            if buffer.shape == kept.shape:
                buffer.data.copy_(kept)
            else:  # a queue that grows
                setattr(module, name, kept.clone())
        if self._carries:
            self._task.set_extra_state(copy.deepcopy(self._carried))
