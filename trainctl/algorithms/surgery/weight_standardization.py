"""Weight standardization (arXiv 1903.10520)."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.algorithms.surgery.layers import forward_with
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count
from trainctl.utils.errors import InputError

_EPSILON = 1e-10


class WeightStandardization(Algorithm):
    """Weight standardization: each forward pass shifts and scales every filter to a mean of 0 and a variance of 1.

    The stored weights stay as they are, under their own names. The outputs grow with a filter's size, so each
    standardized convolution should be followed by a normalisation layer. Paper: Qiao et al., arXiv 1903.10520.

    Args:
        n_last_layers_ignore: How many of the model's last convolutions to leave alone, such as those of a head.
        allow_pretrained: Start from weights that were trained without it, although it changes what they compute.
    """

    rank = 25

    def __init__(self, n_last_layers_ignore: Count = 0, allow_pretrained: bool = False) -> None:
        self.n_last_layers_ignore = n_last_layers_ignore
        self.allow_pretrained = allow_pretrained
        self.spoils_pretrained = None if allow_pretrained else "shifts and rescales every filter"

    def modify_model(self, model: nn.Module) -> None:
        name = type(model).__name__
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
        if layers and len(layers) <= self.n_last_layers_ignore:
            raise InputError(
                f"weight_standardization would change nothing. Set "
                f"'algorithm.weight_standardization.n_last_layers_ignore' below {len(layers)}, the number of "
                f"convolutions in {name}."
            )
        chosen = list(filter(_is_eligible, layers[: len(layers) - self.n_last_layers_ignore]))
        if not chosen:
            raise InputError(f"weight_standardization finds no plain convolution in {name}.")
        for layer in chosen:
            layer.forward = partial(_standardized_forward, layer)  # type: ignore[method-assign]

    def undo_surgery(self, model: nn.Module) -> None:
        """Store the standardized filters as the weights."""
        for layer in model.modules():
            if getattr(vars(layer).get("forward"), "func", None) is _standardized_forward:
                weight = layer.get_parameter("weight")
                layer.weight = nn.Parameter(_standardize(weight.detach()), weight.requires_grad)
                del vars(layer)["forward"]


def _is_eligible(layer: nn.Module) -> bool:
    """Return False if the weight is computed, as under spectral norm, or if a filter is one number and so becomes 0."""
    weight = layer._parameters.get("weight")
    return weight is not None and (nn.parameter.is_lazy(weight) or weight.shape[1:].numel() > 1)


def _standardize(weight: torch.Tensor) -> torch.Tensor:
    within_filter = tuple(range(1, weight.ndim))
    centred = weight - weight.mean(within_filter, keepdim=True)
    return centred * (centred.square().mean(within_filter, keepdim=True) + _EPSILON).rsqrt()


def _standardized_forward(layer: Any, *inputs: Any, **named: Any) -> Any:
    return forward_with(layer, {"weight": _standardize(layer.weight)}, *inputs, **named)
