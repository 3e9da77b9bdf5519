"""Helpers for the passes of a step: checking a loss, guarding BatchNorm, and undoing a failed attempt."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.core.averages import Number, detach_scalar
from trainctl.core.batch import Microbatch
from trainctl.core.task import Loss, Task
from trainctl.runtime.device import copy_all
from trainctl.utils.errors import InputError

_NO_CONTEXT = nullcontext()


class PeerOutOfMemory(Exception):
    """Another rank has reported that it ran out of memory on a microbatch of `size`."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def checked_loss(result: Loss) -> Loss:
    """Return `result` with its count detached, or raise if it is not a scalar sum and a count."""
    if not isinstance(result, tuple) or len(result) != 2 or (torch.is_tensor(result[0]) and result[0].ndim):
        raise InputError(
            "A task's or algorithm's loss must return trainctl.Loss(sum, count): a scalar tensor and how many it sums. "
            "For a mean over a batch, that is trainctl.Loss(mean * len(targets), len(targets))."
        )
    return Loss(result[0], detach_scalar(result[1]))


def safe_divisor(count: Number) -> Number:
    """Replace a count of 0 with 1, so that a batch with nothing to learn from gives a zero gradient and not 0/0."""
    if isinstance(count, torch.Tensor):
        return count + (count == 0)  # a mask, since a branch would wait for the device
    return count or 1


def batchnorms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


class BatchNormGuard:
    """Gives the context for a pass on a microbatch that BatchNorm could not take: one sample, or padding of size 0."""

    def __init__(self, task: Task, synchronised: bool) -> None:
        self._layers = batchnorms(task)
        self._synchronised = synchronised

    def __call__(self, part: Microbatch) -> AbstractContextManager[None]:
        if part.size > 1 or not self._layers:
            return _NO_CONTEXT
        if self._synchronised:
            return _NO_CONTEXT if part.size else _without_samples(self._layers)
        return _lone_sample(self._layers)


@contextmanager
def _lone_sample(layers: list[_BatchNorm]) -> Iterator[None]:
    """Make a BatchNorm layer that gets one value per channel, and would raise, use its running statistics."""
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
    """Make synchronised layers join the all-reduces of both passes without adding samples to the statistics."""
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
    """Undoes what forward passes change besides gradients: buffers, a task's extra state, and logged values."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._owners = [(module, name) for module in task.modules() for name, _ in module.named_buffers(recurse=False)]
        self._has_extra_state = type(task).get_extra_state is not nn.Module.get_extra_state
        self._buffers: list[torch.Tensor] = []
        self._extra_state: Any = None
        self._log_mark = 0

    def mark(self) -> None:
        """Remember the current values."""
        buffers = [getattr(module, name) for module, name in self._owners]
        if [saved.shape for saved in self._buffers] != [buffer.shape for buffer in buffers]:
            self._buffers = [buffer.detach().clone() for buffer in buffers]
        elif buffers:
            copy_all(self._buffers, buffers)
        self._extra_state = copy.deepcopy(self._task.get_extra_state()) if self._has_extra_state else None
        self._log_mark = self._task.averages.mark()

    def revert(self) -> None:
        """Return to the values at the last `mark`."""
        self.revert_state()
        self._task.averages.discard(since=self._log_mark)

    def revert_state(self) -> None:
        """Revert all but the logged values."""
        for (module, name), saved in zip(self._owners, self._buffers, strict=True):
            buffer = getattr(module, name)
            if buffer.shape == saved.shape:
                buffer.data.copy_(saved)
            else:  # a queue that grows
                setattr(module, name, saved.clone())
        if self._has_extra_state:
            self._task.set_extra_state(copy.deepcopy(self._extra_state))
