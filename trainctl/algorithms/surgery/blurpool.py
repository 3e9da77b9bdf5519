"""BlurPool (Zhang, ICML 2019).

The layers stay where they are and get hooks, so their names, their weights and a subclass's own `forward` are kept.
The hooks are plain functions, so they survive copying or pickling the model.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.utils import _pair

from trainctl.algorithms.surgery.layers import cannot_undo
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count
from trainctl.utils.errors import InputError


class Blur(nn.Module):
    """The filter (1, 2, 1) x (1, 2, 1) / 16 on each channel, with zero padding."""

    taps: torch.Tensor

    def __init__(self, stride: Any = 1) -> None:
        super().__init__()
        self.stride = _pair(stride)
        line = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("taps", line.outer(line), persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Blur (batch, channels, height, width) features, and subsample them by the stride."""
        channels = features.shape[-3]  # a max-pool's channels are not known in advance
        filters = self.taps.to(features.dtype).repeat(channels, 1, 1, 1)
        return F.conv2d(features, filters, stride=self.stride, padding=1, groups=channels)

    def extra_repr(self) -> str:
        return f"stride={self.stride}"


class BlurPool(Algorithm):
    """BlurPool: a low-pass filter wherever a feature map is about to be subsampled.

    A fixed 3x3 low-pass filter goes wherever a max-pool or a strided convolution subsamples, at some cost per step.
    Paper: Zhang, ICML 2019.

    Args:
        replace_convs: Blur at each strided `Conv2d`.
        replace_maxpools: Run each `MaxPool2d` at stride 1, then blur at its old stride.
        blur_first: Blur ahead of a convolution. False runs it at stride 1 and blurs afterwards, which costs more.
        min_channels: Convolutions with fewer input channels, such as an RGB stem, are left alone.
    """

    rank = 10

    def __init__(
        self,
        replace_convs: bool = True,
        replace_maxpools: bool = True,
        blur_first: bool = True,
        min_channels: Count = 16,
    ) -> None:
        self.replace_convs = replace_convs
        self.replace_maxpools = replace_maxpools
        self.blur_first = blur_first
        self.min_channels = min_channels

    def modify_model(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if not isinstance(getattr(layer, "blur", None), Blur)]
        strided = [layer for layer in layers if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1]
        if self.replace_convs:
            for conv in strided:
                if conv.in_channels >= self.min_channels:
                    self._blur_conv(conv)
        if self.replace_maxpools:
            for pool in layers:
                if isinstance(pool, nn.MaxPool2d) and not pool.return_indices:
                    _blur_pool(pool)
        if not any(isinstance(layer, Blur) for layer in model.modules()):
            widest = max((conv.in_channels for conv in strided), default=0)
            if widest and self.replace_convs:
                hint = (
                    f"Its strided convolutions have at most {widest} input channels: set "
                    f"algorithm.blurpool.min_channels={widest}."
                )
            else:
                hint = "It needs a MaxPool2d (with 'replace_maxpools') or a strided Conv2d (with 'replace_convs')."
            raise InputError(f"blurpool finds nothing to replace in {type(model).__name__}. {hint}")

    def undo_surgery(self, model: nn.Module) -> None:
        raise cannot_undo("blurpool")

    def _blur_conv(self, conv: nn.Conv2d) -> None:
        if self.blur_first:
            conv.blur = Blur()
            conv.register_forward_pre_hook(_blur_input)
        else:
            conv.blur = Blur(conv.stride)
            conv.stride = (1, 1)
            conv.register_forward_hook(_blur_output)


def _blur_pool(pool: Any) -> None:
    if pool.ceil_mode:
        # That mode adds a last window that hangs over the edge. At stride 1 only padding can keep the output's size.
        axes = zip(*map(_pair, (pool.kernel_size, pool.stride, pool.padding, pool.dilation)), strict=True)
        pool.overhang = [min(stride - 1, dilation * (size - 1) - pad) for size, stride, pad, dilation in axes]
        pool.register_forward_pre_hook(_pad_overhang)
    pool.blur = Blur(pool.stride)
    pool.stride = (1, 1)
    pool.ceil_mode = False
    pool.register_forward_hook(_blur_output)


def _blur_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer.blur(inputs[0]), *inputs[1:]


def _blur_output(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return layer.blur(output)


def _pad_overhang(pool: Any, inputs: tuple[Any, ...]) -> torch.Tensor:
    return F.pad(inputs[0], (0, pool.overhang[1], 0, pool.overhang[0]), value=-math.inf)
