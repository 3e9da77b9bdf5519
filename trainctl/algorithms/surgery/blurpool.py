"""BlurPool (Zhang, ICML 2019).

The layers stay where they are and get hooks, so their names, their weights and a subclass's own `forward` are kept.
The hooks are plain functions, which a copy or a pickle of the model takes along.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.utils import _pair

from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count
from trainctl.utils.errors import InputError


class Blur(nn.Module):
    """The filter (1, 2, 1) x (1, 2, 1) / 16 on each channel, with zero padding."""

    taps: torch.Tensor

    def __init__(self, stride: Any = 1) -> None:
        super().__init__()
        self.stride, line = _pair(stride), torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("taps", line.outer(line), persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        channels = features.shape[-3]  # a max-pool does not know them beforehand
        filters = self.taps.to(features.dtype).repeat(channels, 1, 1, 1)
        return F.conv2d(features, filters, stride=self.stride, padding=1, groups=channels)

    def extra_repr(self) -> str:
        return f"stride={self.stride}"


class BlurPool(Algorithm):
    """Low-pass filters a feature map wherever it is about to be subsampled."""

    rank = 10

    def __init__(
        self,
        replace_convs: bool = True,
        replace_maxpools: bool = True,
        blur_first: bool = True,
        min_channels: Count = 16,
    ) -> None:
        self.replace_convs, self.replace_maxpools = replace_convs, replace_maxpools
        self.blur_first, self.min_channels = blur_first, min_channels

    def modify_model(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if not isinstance(getattr(layer, "blur", None), Blur)]
        strided = [layer for layer in layers if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1]
        for conv in strided if self.replace_convs else ():
            if conv.in_channels >= self.min_channels:
                self._blur_conv(conv)
        for pool in layers if self.replace_maxpools else ():
            if isinstance(pool, nn.MaxPool2d) and not pool.return_indices:
                _blur_pool(pool)
        if not any(isinstance(layer, Blur) for layer in model.modules()):
            widest = max((conv.in_channels for conv in strided), default=0)
            raise InputError(
                f"blurpool finds nothing to replace in {type(model).__name__}. "
                + (
                    f"Its strided convolutions have at most {widest} input channels: set "
                    f"algorithm.blurpool.min_channels={widest}."
                    if widest and self.replace_convs
                    else "It needs a MaxPool2d (with 'replace_maxpools') or a strided Conv2d (with 'replace_convs')."
                )
            )

    def _blur_conv(self, conv: nn.Conv2d) -> None:
        if self.blur_first:
            conv.blur = Blur()
            conv.register_forward_pre_hook(_blur_input)
        else:
            conv.blur, conv.stride = Blur(conv.stride), (1, 1)
            conv.register_forward_hook(_blur_output)


def _blur_pool(pool: Any) -> None:
    if pool.ceil_mode:
        # That mode adds a last window that hangs over the edge. At stride 1 only padding can keep the output's size.
        axes = zip(*map(_pair, (pool.kernel_size, pool.stride, pool.padding, pool.dilation)), strict=True)
        pool.overhang = [min(stride - 1, gap * (size - 1) - pad) for size, stride, pad, gap in axes]
        pool.register_forward_pre_hook(_pad_overhang)
    pool.blur, pool.stride, pool.ceil_mode = Blur(pool.stride), (1, 1), False
    pool.register_forward_hook(_blur_output)


def _blur_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer.blur(inputs[0]), *inputs[1:]


def _blur_output(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return layer.blur(output)


def _pad_overhang(pool: Any, inputs: tuple[Any, ...]) -> torch.Tensor:
    return F.pad(inputs[0], (0, pool.overhang[1], 0, pool.overhang[0]), value=-math.inf)
