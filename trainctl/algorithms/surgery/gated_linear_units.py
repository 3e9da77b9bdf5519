"""Gated linear units in a transformer's feed-forward blocks (arXiv 2002.05202)."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.algorithms.surgery.layers import cannot_undo, linear_sizes
from trainctl.core.hooks import Algorithm
from trainctl.utils.errors import InputError

# The names, within a block, of the layer that widens the features and of the one that narrows them again.
_LAYOUTS = (
    ("intermediate.dense", "output.dense"),  # BERT, RoBERTa
    ("lin1", "lin2"),  # DistilBERT
    ("c_fc", "c_proj"),  # GPT-2
    ("dense_h_to_4h", "dense_4h_to_h"),  # GPT-NeoX
    ("fc1", "fc2"),  # timm, CLIP, OPT
    ("linear1", "linear2"),  # torch's own transformer layers
)
_TORCHVISION_BLOCKS = ("MLPBlock", "MLP")  # each is a Sequential


class FeedForwardGate(nn.Module):
    """The factor `x V + c` on a block's hidden features. It starts as 1 for every input."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden, inputs))
        self.bias = nn.Parameter(torch.ones(hidden))
        self.factor: torch.Tensor | None = None  # set only between the block's two layers

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map (..., inputs) features to the (..., hidden) factor."""
        return F.linear(features, self.weight, self.bias)

    def read(self, widening: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Compute the factor, as a forward pre-hook of the block's first layer."""
        self.factor = self(inputs[0])

    def multiply(self, narrowing: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Apply the factor, as a forward pre-hook of the block's second layer."""
        gated = inputs[0] * self.factor
        self.factor = None
        return gated, *inputs[1:]


class GatedLinearUnits(Algorithm):
    """Gated linear units: each feed-forward block computes `act(x W + b) * (x V + c)`. It takes no arguments.

    The block keeps its activation, so GELU gives GEGLU and SiLU gives SwiGLU. `V` starts at 0 and `c` at 1, so the
    model at first computes what it did, and pretrained weights lose nothing. The gate becomes the first layer's child
    `gate`, so no existing weight is renamed. Paper: Shazeer, arXiv 2002.05202.
    """

    rank = 15

    def modify_model(self, model: nn.Module) -> None:
        blocks = list(_feed_forward_blocks(model))
        if not blocks:
            raise InputError(
                f"gated_linear_units finds no ungated feed-forward block in {type(model).__name__}. It knows those of "
                "BERT, GPT-2, timm's and torchvision's transformers and torch's own. Llama's are gated already."
            )
        for widening, narrowing, sizes in blocks:
            if not hasattr(widening, "gate"):
                widening.gate = gate = FeedForwardGate(*sizes).to(next(widening.parameters()).device)
                widening.register_forward_pre_hook(gate.read)
                narrowing.register_forward_pre_hook(gate.multiply)

    def undo_surgery(self, model: nn.Module) -> None:
        raise cannot_undo("gated_linear_units")


def _feed_forward_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, tuple[int, int]]]:
    """Yield the two linear layers of each block, and the first one's numbers of inputs and outputs."""
    for block in model.modules():
        is_torchvision = isinstance(block, nn.Sequential) and type(block).__name__ in _TORCHVISION_BLOCKS
        for names in [("0", "3")] if is_torchvision else _LAYOUTS:
            try:
                widening, narrowing = map(block.get_submodule, names)
            except AttributeError:
                continue
            sizes = linear_sizes(widening)
            if sizes and sizes[0] <= sizes[1] and linear_sizes(narrowing) == sizes[::-1]:
                yield widening, narrowing, sizes
