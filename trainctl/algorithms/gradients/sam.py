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
    """Sharpness-aware minimisation: each update uses the gradient at a point `rho` uphill of the weights.

    Each update uses the gradient at `weights + rho * g / norm(g)`, where `g` is the gradient of the whole step. Use it
    for better generalisation when a step may cost twice as much. Paper: arXiv 2010.01412.

    Both passes see the same batch and the same dropout masks. BatchNorm statistics and logged values come from the
    first pass, and clipping acts on the second.

    Args:
        rho: The L2 norm of the perturbation of the weights.
        epsilon: Added to the gradient's norm before dividing by it.
        interval: Apply SAM every this many steps. The others are ordinary steps.
    """

    rank = 800

    def __init__(self, rho: NonNegative = 0.05, epsilon: Positive = 1e-12, interval: PositiveInt = 1) -> None:
        self.rho = rho
        self.epsilon = epsilon
        self.interval = interval

    def start(self, state: State) -> None:
        steps = state.clock.total_steps
        if steps is not None and self.interval > steps and not state.settings.debug.fast_dev_run:
            raise InputError(f"'algorithm.sam.interval' is {self.interval}, but the run has only {steps:,} steps.")
        self._parameters = trained_parameters(state)
        self._buffers = [
            (module, name) for module in state.task.modules() for name, _ in module.named_buffers(recurse=False)
        ]

    def gradients(self, state: State, compute: Callable[[], None]) -> None:
        if (state.clock.step + 1) % self.interval:
            compute()
            return
        task = state.task
        stateful = carries_state(state.task)
        state_before = copy.deepcopy(task.get_extra_state()) if stateful else None
        compute()
        perturbed = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not perturbed:
            return
        # Subtracting the perturbation again would round, and BatchNorm must not learn from the perturbed weights.
        weights = [local(parameter.detach()) for parameter in perturbed]
        with _restored(lambda: [*weights, *(getattr(module, name) for module, name in self._buffers)]):
            torch._foreach_add_(weights, self._perturbation(state, perturbed))
            if stateful:
                state_after = copy.deepcopy(task.get_extra_state())
                task.set_extra_state(state_before)
            compute()
            if stateful:
                task.set_extra_state(state_after)

    @torch.no_grad()
    def _perturbation(self, state: State, parameters: list[Any]) -> list[torch.Tensor]:
        """Return the gradients, scaled in place to a joint norm of `rho`. That cancels fp16's loss scale too."""
        gradients = [local(parameter.grad).to_dense() for parameter in parameters]
        squares = torch.stack([norm.float() for norm in torch._foreach_norm(gradients)]).square()
        if state.ranks.sharded:  # what is not sharded is the same on every rank, and must count once
            sharded = [square for square, parameter in zip(squares, parameters, strict=True) if is_sharded(parameter)]
            local_sum = sum(sharded, squares.new_zeros(()))
            squares = squares.sum() - local_sum + state.ranks.sum_over_shards(local_sum)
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
    """Restore the tensors' values after the block.

    `tensors` is called again at the end, since a module may replace a buffer with a new tensor.
    """
    with torch.no_grad():
        backups = [torch.empty_like(tensor) for tensor in tensors()]
        _copy(backups, tensors())
    try:
        yield
    finally:
        with torch.no_grad():
            _copy(tensors(), backups)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target, except a buffer whose shape has changed meanwhile."""
    pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target.shape == source.shape]
    copy_all([target for target, _ in pairs], [source for _, source in pairs])
