"""Channels-last memory layout, which makes convolutions faster and changes no mathematics."""

import torch
from torch import nn


def set_layout(model: nn.Module, layout: torch.memory_format) -> bool:
    """Convert the 2-D convolutions, whose outputs then follow suit. False if there are none."""
    weights = [
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not nn.parameter.is_lazy(module.weight)
    ]
    for weight in weights:
        weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)
    return bool(weights)
