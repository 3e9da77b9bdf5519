"""Squeeze-and-excitation (arXiv 1709.01507)."""

from typing import Any

import torch
from torch import nn

from trainctl.algorithms.surgery.layers import cannot_undo
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count, Positive
from trainctl.utils.errors import InputError


class ChannelGate(nn.Module):
    """A gate that scales each channel by a weight computed from the means of all channels."""

    def __init__(self, channels: int, latent: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, latent, bias=False)
        self.excite = nn.Linear(latent, channels, bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Scale (batch, channels, height, width) features, keeping their shape."""
        weights = self.excite(self.squeeze(features.mean((-2, -1))).relu()).sigmoid()
        return features * weights[..., None, None]


class SqueezeExcite(Algorithm):
    """Squeeze-and-excitation: a learned gate per channel after each wide convolution.

    Each channel gets a learned gate, computed from the means of all channels. The gate becomes the convolution's child
    `squeeze_excite`, so no existing weight is renamed. The quickstart's small model needs `min_channels=32`. Paper:
    arXiv 1709.01507.

    Args:
        latent_channels: The gate's hidden width. Below 1, it is a fraction of the convolution's output channels.
        min_channels: Convolutions with fewer input or output channels are left alone.
    """

    rank = 20

    def __init__(self, latent_channels: Positive = 64, min_channels: Count = 128) -> None:
        if latent_channels > 1 and latent_channels % 1:
            raise InputError(
                f"squeeze_excite: 'latent_channels' is a whole number or a fraction below 1, not {latent_channels}."
            )
        self.latent_channels = latent_channels
        self.min_channels = min_channels

    def modify_model(self, model: nn.Module) -> None:
        widths = {
            conv: min(conv.in_channels, conv.out_channels) for conv in model.modules() if isinstance(conv, nn.Conv2d)
        }
        if not widths:
            raise InputError(f"squeeze_excite needs a model with Conv2d layers, and {type(model).__name__} has none.")
        widest = max(widths.values())
        if widest < self.min_channels:
            raise InputError(
                f"squeeze_excite finds no convolution in {type(model).__name__} with at least {self.min_channels} "
                f"channels in and out. Set algorithm.squeeze_excite.min_channels={widest}, or use a wider model."
            )
        for conv, width in widths.items():
            if width >= self.min_channels and not hasattr(conv, "squeeze_excite"):
                latent = self.latent_channels * (conv.out_channels if self.latent_channels < 1 else 1)
                conv.squeeze_excite = ChannelGate(conv.out_channels, max(1, int(latent))).to(conv.weight)
                conv.register_forward_hook(_gate)

    def undo_surgery(self, model: nn.Module) -> None:
        raise cannot_undo("squeeze_excite")


def _gate(conv: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return conv.squeeze_excite(output)
