"""Low-rank factorization of convolutions and linear layers (arXiv 1505.06798), started from the SVD (2105.01029)."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from trainctl.algorithms.surgery.layers import linear_sizes
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count, Positive
from trainctl.core.state import State
from trainctl.models.frozen_linear import is_linear
from trainctl.models.parts import head
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural


class Factorized(nn.Module):
    """Two layers in the place of one: `down` to a few latent features, and `up` from them to the outputs.

    Args:
        layer: A `Conv2d`, a `Linear`, or GPT-2's linear layer. It gives up its weight and its bias.
        rank: The number of latent features or channels.
    """

    down: nn.Linear | nn.Conv2d
    up: nn.Linear | nn.Conv2d

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        inputs, outputs = _sizes(layer)
        like = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        if isinstance(layer, nn.Conv2d):
            keys = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
            self.down = nn.Conv2d(inputs, rank, bias=False, **{key: getattr(layer, key) for key in keys}, **like)
            self.up = nn.Conv2d(rank, outputs, 1, bias=False, **like)
            self.in_channels = inputs
            self.out_channels = outputs
        else:
            self.down = nn.Linear(inputs, rank, bias=False, **like)
            self.up = nn.Linear(rank, outputs, bias=False, **like)
            self.in_features = inputs
            self.out_features = outputs
        self.full_shape = layer.weight.shape
        self._is_transposed = not isinstance(layer, nn.Conv2d | nn.Linear)
        for name, factor in self._factors(layer.weight).items():
            self.get_parameter(name).requires_grad_(layer.weight.requires_grad).detach().copy_(factor)
        self.up.bias = layer.bias
        self.train(layer.training)
        layer.weight = layer.bias = None
        self._emptied = (layer,)  # in a tuple, so that it is no submodule

    @property
    def weight(self) -> torch.Tensor:
        """The product of the factors, for a model that reads a layer's weight and does not call the layer."""
        product = self.up.weight.flatten(1) @ self.down.weight.flatten(1)
        return product.T if self._is_transposed else product.view(self.full_shape)

    @property
    def bias(self) -> torch.Tensor | None:
        return self.up.bias

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Take and return what the original layer does."""
        return self.up(self.down(features))

    def convert_saved(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Turn the tensors of a layer that was saved whole into this one's, for `load_weights`."""
        if getattr(saved.get("weight"), "shape", None) != self.full_shape:
            return saved
        return self._factors(saved["weight"]) | ({"up.bias": saved["bias"]} if "bias" in saved else {})

    def joined(self) -> nn.Module:
        """Return the original layer, with the product of the factors as its weight."""
        (layer,) = self._emptied
        layer.weight = nn.Parameter(self.weight.detach().contiguous(), self.up.weight.requires_grad)
        layer.bias = self.bias
        return layer.train(self.training)

    def _factors(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        matrix = weight.detach().float()
        up, down = low_rank_factors(matrix.T if self._is_transposed else matrix.flatten(1), len(self.down.weight))
        return {"down.weight": down.reshape(self.down.weight.shape), "up.weight": up.reshape(self.up.weight.shape)}


class Factorize(Algorithm):
    """Factorization: each large convolution and linear layer becomes two thin ones.

    Their product starts as the closest matrix of that rank to the layer's weight, be that random or pretrained. The
    head, tied weights, grouped convolutions and layers that would not get smaller are left alone.
    Papers: Zhang et al., arXiv 1505.06798; Khodak et al., ICLR 2021.

    Args:
        factorize_convs: Turn a `Conv2d` into one with fewer outputs, followed by a 1x1 convolution.
        factorize_linears: Turn a linear layer into two.
        min_channels: Convolutions with fewer input or output channels are left alone.
        latent_channels: The channels between the two. Below 1, it is a fraction of the inputs or the outputs,
            whichever are fewer.
        min_features: Linear layers with fewer inputs or outputs are left alone.
        latent_features: The features between the two. Below 1, it is a fraction likewise.
    """

    rank = 5  # before any surgery that hangs hooks on the layers which it replaces

    def __init__(
        self,
        factorize_convs: bool = True,
        factorize_linears: bool = True,
        min_channels: Count = 256,
        latent_channels: Positive = 0.25,
        min_features: Count = 256,
        latent_features: Positive = 128,
    ) -> None:
        for key, latent in (("latent_channels", latent_channels), ("latent_features", latent_features)):
            if latent > 1 and latent % 1:
                raise InputError(f"factorize: '{key}' is a whole number or a fraction below 1, not {latent}.")
        self.factorize_convs = factorize_convs
        self.factorize_linears = factorize_linears
        self.min_channels = min_channels
        self.latent_channels = latent_channels
        self.min_features = min_features
        self.latent_features = latent_features

    def modify_model(self, model: nn.Module) -> None:
        if hasattr(model, "peft_config"):
            raise InputError("factorize would cut down the base that 'model.lora' keeps frozen. Use one of them.")
        layers = self._candidates(model)
        ranks = {name: rank for name, layer in layers.items() if (rank := self._rank(layer))}
        if not ranks:
            raise InputError(f"factorize finds nothing to shrink in {type(model).__name__}. {_hint(layers)}")
        for name, rank in ranks.items():
            model.set_submodule(name, Factorized(layers[name], rank))

    def undo_surgery(self, model: nn.Module) -> None:
        """Multiply the factors out."""
        for name, layer in list(model.named_modules()):
            if isinstance(layer, Factorized):
                model.set_submodule(name, layer.joined())

    def start(self, state: State) -> None:
        layers = [layer for layer in state.model.modules() if isinstance(layer, Factorized)]
        before = sum(layer.full_shape.numel() for layer in layers)
        after = sum(layer.down.weight.numel() + layer.up.weight.numel() for layer in layers)
        log.info(
            f"factorize keeps {after:,} of the {before:,} weights of {plural(len(layers), 'layer')}. "
            "A pretrained layer starts from only its strongest directions."
        )

    def _candidates(self, model: nn.Module) -> dict[str, nn.Module]:
        """Return the layers that could be replaced, whatever their sizes, by name."""
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        in_head = {module for part in head(model) for module in part.modules()}
        return {
            name: layer
            for name, layer in model.named_modules()
            if self._takes_kind_of(layer) and layer not in in_head
            if not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
            if all(uses[parameter] == 1 for parameter in layer.parameters())
        }

    def _takes_kind_of(self, layer: nn.Module) -> bool:
        """Return False for a subclass too, which may compute something else."""
        if isinstance(layer, nn.Conv2d):
            return self.factorize_convs and type(layer) is nn.Conv2d and layer.groups == 1
        is_subclass = isinstance(layer, nn.Linear) and type(layer) is not nn.Linear
        return self.factorize_linears and is_linear(layer) and not is_subclass

    def _rank(self, layer: Any) -> int | None:
        """Return the layer's latent size, or None if it is too small or its factors would be no smaller."""
        is_convolution = isinstance(layer, nn.Conv2d)
        least = self.min_channels if is_convolution else self.min_features
        latent = self.latent_channels if is_convolution else self.latent_features
        inputs, outputs = _sizes(layer)
        rank = max(1, int(latent * min(inputs, outputs) if latent < 1 else latent))
        weights = layer.weight.numel()
        is_smaller = rank * (weights // outputs + outputs) < weights
        return rank if min(inputs, outputs) >= least and is_smaller else None


def low_rank_factors(matrix: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `U sqrt(S)` and `sqrt(S) V^T` of the matrix's SVD, cut to `rank`."""
    if matrix.shape[0] > matrix.shape[1]:
        left, right = low_rank_factors(matrix.T, rank)
        return right.T, left.T
    # This is repeated whenever a run is opened, and the smaller Gram matrix's eigenvectors cost less than an SVD.
    vectors = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -rank:].flip(1)
    # LAPACK may return either sign, and ranks on different machines must agree.
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    rows = vectors.T @ matrix
    roots = rows.norm(dim=1).sqrt()
    roots = torch.where(roots > 0, roots, 1)  # if both factors were zero, neither would ever get a gradient
    return vectors * roots, rows / roots[:, None]


def _sizes(layer: Any) -> tuple[int, int]:
    return linear_sizes(layer) or (layer.in_channels, layer.out_channels)


def _hint(layers: dict[str, nn.Module]) -> str:
    """Say which settings would take the widest of the layers."""
    if not layers:
        return "It needs an ungrouped Conv2d or a linear layer, outside the head and with weights of its own."
    widest = max(layers.values(), key=lambda layer: min(_sizes(layer)))
    unit = "channels" if isinstance(widest, nn.Conv2d) else "features"
    return (
        f"For its widest layer, set algorithm.factorize.min_{unit}={min(_sizes(widest))} "
        f"algorithm.factorize.latent_{unit}=0.25."
    )
