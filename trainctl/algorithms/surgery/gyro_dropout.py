"""Gyro dropout (Lee, Choi, Lee and Seo, MLSys 2022).

A subnetwork's masks follow from the seed and its number, and whose turn it is from the clock. So nothing is saved.
"""

import math
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import nn

from trainctl.algorithms.batches import trial
from trainctl.algorithms.surgery.layers import StepForwards, linear_sizes
from trainctl.core.draws import address
from trainctl.core.schema import PositiveInt, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class GyroDropout(StepForwards):
    """Gyro dropout: a fixed set of subnetworks is trained a few at a time, in place of new dropout masks in each step.

    The run is divided into `sigma / tau` equal periods. In each, the samples take turns at that period's `tau`
    subnetworks. It acts on each `nn.Dropout` that gets (batch, features) or (batch, tokens, features), where all
    tokens share a mask. Other dropout stays as it is, and evaluation is unchanged. Paper: Lee et al., MLSys 2022.

    Args:
        p: The share of the features that a subnetwork lacks. None keeps each layer's own rate.
        sigma: The number of subnetworks in the whole run.
        tau: How many of them train at the same time.
    """

    rank = 55
    needs_decomposing_loss = True  # a pass that is repeated for a coupled loss is not told its place in the batch

    def __init__(
        self,
        p: Annotated[float, Range(0, 0.99, above=True)] | None = None,
        sigma: PositiveInt = 256,
        tau: PositiveInt = 16,
    ) -> None:
        if sigma % tau:
            raise InputError(f"gyro_dropout: 'sigma' must be a multiple of 'tau', and {sigma} is not one of {tau}.")
        self.p = p
        self.sigma = sigma
        self.tau = tau

    def start(self, state: State) -> None:
        widths = _dropout_widths(state)
        if not widths:
            raise InputError(
                f"gyro_dropout finds no nn.Dropout in {type(state.model).__name__} that gets (batch, features) or "
                "(batch, tokens, features)."
            )
        layers = {name: state.model.get_submodule(name) for name in widths}
        layers = {name: layer for name, layer in layers.items() if self.p or 0 < layer.p < 1}  # type: ignore[operator]
        if not layers:
            raise InputError("gyro_dropout would drop nothing at the model's rates. Set algorithm.gyro_dropout.p=0.5.")
        # A feature is kept where its number is at least the rate. Compiled passes read these, so they change in place.
        self._numbers = {
            name: {width: torch.empty(self.tau, width, device=state.device) for width in widths[name]}
            for name in layers
        }
        self._first_turn = torch.zeros((), dtype=torch.long, device=state.device)
        self._period: int | None = None
        self.forwards = {
            layer: partial(_masked_forward, layer, self.p, self._numbers[name], self._first_turn)
            for name, layer in layers.items()
        }

    def before_step(self, state: State) -> None:
        super().before_step(state)
        self.before_pass(state, 0)  # a task or another algorithm may run the model before the first pass
        periods = self.sigma // self.tau
        period = min(periods - 1, math.floor(state.clock.progress * periods + 1e-9))
        if period == self._period:
            return
        self._period = period
        for name, by_width in self._numbers.items():
            for width, numbers in by_width.items():
                generator = np.random.default_rng(address(state.settings.seed, "gyro_dropout", name, width, period))
                drawn = torch.from_numpy(generator.random((self.tau, width), dtype=np.float32))
                numbers.copy_(drawn, non_blocking=numbers.is_cuda)

    def before_pass(self, state: State, first: int) -> None:
        # Counting from the start of the run gives every subnetwork its turn, even in batches smaller than tau.
        self._first_turn.fill_((state.clock.samples + first) % self.tau)


def _dropout_widths(state: State) -> dict[str, set[int]]:
    """Return, by name, the numbers of features with which a trial pass calls each `nn.Dropout` that suits."""
    modules = dict(state.model.named_modules())
    # In (batch, channels, time), the last size is no linear layer's.
    feature_sizes = {size for module in modules.values() for size in linear_sizes(module) or ()}
    widths: dict[str, set[int]] = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        shape: tuple[int, ...] = inputs[0].shape if inputs else ()
        has_features = len(shape) == 2 or (len(shape) == 3 and shape[-1] in feature_sizes)
        if has_features and shape[0] == state.example_size:
            widths.setdefault(name, set()).add(shape[-1])

    with ExitStack() as hooks, trial("gyro_dropout needs a forward pass"):
        for name, module in modules.items():
            if type(module) is nn.Dropout:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        state.try_forward(state.example)
    return widths


def _masked_forward(
    layer: Any, rate: float | None, numbers: dict[int, torch.Tensor], first_turn: torch.Tensor, features: torch.Tensor
) -> torch.Tensor:
    if not layer.training or features.ndim not in (2, 3) or features.shape[-1] not in numbers:
        return nn.Dropout.forward(layer, features)
    rate = rate or layer.p
    of_subnetworks = numbers[features.shape[-1]]
    turns = (first_turn + torch.arange(features.shape[0], device=features.device)) % len(of_subnetworks)
    kept = of_subnetworks[turns] >= rate
    return features * (kept if features.ndim == 2 else kept[:, None]) / (1 - rate)
