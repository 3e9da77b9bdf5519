"""Helpers that change what a layer computes, and leave its class and the names of its weights alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainctl.core.hooks import Algorithm
from trainctl.core.state import State
from trainctl.models.frozen_linear import is_linear
from trainctl.utils.errors import InputError


class StepForwards(Algorithm):
    """An algorithm that replaces the `forward` of some layers during each step. Between steps the model is as it was.

    Attributes:
        forwards: The replacement for each layer. A subclass sets it in `start`.
    """

    forwards: Mapping[nn.Module, Callable[..., Any]]

    def before_step(self, state: State) -> None:
        self._own_forwards = {layer: vars(layer).get("forward") for layer in self.forwards}
        for layer, forward in self.forwards.items():
            vars(layer)["forward"] = forward

    def after_step(self, state: State) -> None:
        for layer, forward in self._own_forwards.items():
            if forward is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = forward


def forward_with(layer: Any, parameters: Mapping[str, torch.Tensor], *inputs: Any, **named: Any) -> Any:
    """Run the `forward` of the layer's class, with other tensors in the place of these of its parameters."""
    own = {name: layer._parameters[name] for name in parameters}
    layer._parameters.update(parameters)
    try:
        return type(layer).forward(layer, *inputs, **named)
    finally:
        layer._parameters.update(own)


def linear_sizes(layer: Any) -> tuple[int, int] | None:
    """Return the numbers of inputs and outputs of a linear layer, also one under an adapter, or None for any other."""
    layer = getattr(layer, "base_layer", layer)
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if is_linear(layer) else None


def cannot_undo(name: str) -> InputError:
    """Return the error of an algorithm whose model no instance of the original class can equal."""
    return InputError(
        f"{name} has changed what the model computes, and transformers would open the folder without that change. "
        "Use --format onnx, pt2 or torchscript, or open the run with trainctl.load."
    )
