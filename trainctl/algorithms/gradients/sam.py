"""Sharpness-aware minimisation (arXiv 2010.01412)."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainctl.algorithms.batches import carries_state
from trainctl.algorithms.weights.averaging import trained_parameters
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import NonNegative, Positive, PositiveInt
from trainctl.core.state import State
from trainctl.distributed.shards import is_sharded, local
from trainctl.runtime.device import copy_all
from trainctl.utils.errors import InputError


class SAM(Algorithm):
    """Steps with the gradient from a point `rho` uphill. Both passes see the same batch and the same dropout masks."""

    rank = 800

    def __init__(self, rho: NonNegative = 0.05, epsilon: Positive = 1e-12, interval: PositiveInt = 1) -> None:
        self.rho, self.epsilon, self.interval = rho, epsilon, interval

    def start(self, state: State) -> None:
        steps = state.clock.total_steps
        if steps is not None and self.interval > steps and not state.settings.debug.fast_dev_run:
            raise InputError(f"'algorithm.sam.interval' is {self.interval}, but the run has only {steps:,} steps.")
        self._parameters = trained_parameters(state)
        self._buffers = [(each, name) for each in state.task.modules() for name, _ in each.named_buffers(recurse=False)]

    def gradients(self, state: State, compute: Callable[[], None]) -> None:
        if (state.clock.step + 1) % self.interval:
            compute()
            return
        task, carries = state.task, carries_state(state.task)
        carried = copy.deepcopy(task.get_extra_state()) if carries else None
        compute()
        moved = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not moved:
            return
        # Subtracting the move again would round, and BatchNorm must not learn from the displaced weights.
        weights = [local(parameter.detach()) for parameter in moved]
        with _restored(lambda: [*weights, *(getattr(module, name) for module, name in self._buffers)]):
            torch._foreach_add_(weights, self._ascent(state, moved))
            if carries:
                following = copy.deepcopy(task.get_extra_state())
                task.set_extra_state(carried)
            compute()
            if carries:
                task.set_extra_state(following)

    @torch.no_grad()
    def _ascent(self, state: State, moved: list[Any]) -> list[torch.Tensor]:
        """The gradients, scaled in place to a joint length of `rho`. That cancels fp16's loss scale too."""
        gradients = [local(parameter.grad).to_dense() for parameter in moved]
        squares = torch.stack([norm.float() for norm in torch._foreach_norm(gradients)]).square()
        if state.ranks.sharded:  # what is not sharded is the same on every rank, and must count once
            sharded = [square for square, parameter in zip(squares, moved, strict=True) if is_sharded(parameter)]
            own = sum(sharded, squares.new_zeros(()))
            squares = squares.sum() - own + state.ranks.sum(own.clone())
        norm = squares.sum().sqrt()
        if state.precision == "amp_fp16":
            # After an overflow nothing moves, so the second pass overflows too and the scaler skips the step.
            norm = norm.nan_to_num(nan=torch.inf, posinf=torch.inf)
            for gradient in gradients:
                gradient.nan_to_num_()
        torch._foreach_mul_(gradients, self.rho / (norm + self.epsilon))
        return gradients


@contextmanager
def _restored(tensors: Callable[[], list[torch.Tensor]]) -> Iterator[None]:
    """`tensors` is asked twice, since a module may put a new tensor in a buffer's place."""
    with torch.no_grad():
        kept = [torch.empty_like(tensor) for tensor in tensors()]
        _copy(kept, tensors())
    try:
        yield
    finally:
        with torch.no_grad():
            _copy(tensors(), kept)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """A buffer that has grown meanwhile is left as it is."""
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].shape == pair[1].shape]
    copy_all([target for target, _ in pairs], [source for _, source in pairs])
