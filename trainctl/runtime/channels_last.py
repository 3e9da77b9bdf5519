"""Channels-last memory layout, which makes convolutions faster and changes no mathematics."""

import torch
from torch import nn


def set_layout(model: nn.Module, layout: torch.memory_format) -> bool:
    """Convert the weights of the 2-D convolutions, whose outputs then follow. Return whether there are any."""
    weights = [
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not nn.parameter.is_lazy(module.weight)
    ]
    for weight in weights:
        weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)
    return bool(weights)


def trips_cpu_kernel(model: nn.Module) -> bool:
    """Return whether the model has a convolution that is unsafe in channels-last on the CPU.

    In that layout, torch 2.14's backward pass of a strided 1x1 convolution of under 8 channels corrupts memory.
    """
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d) and module.weight.is_cpu)
    return any(conv.kernel_size == (1, 1) and max(conv.stride) > 1 and conv.in_channels < 8 for conv in convolutions)
