"""The shallow network of Keller Jordan's CIFAR-10 speed runs (arXiv 2404.00498). The defaults are airbench94."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import nn

from trainctl.core.schema import Count, Positive, PositiveInt
from trainctl.utils.errors import InputError


class Airbench(nn.Module):
    """A stem made for the algorithm `whitening`, stages that each halve the sides, and a head after global max pooling.

    Args:
        num_classes: The number of outputs.
        in_channels: The images' channels.
        widths: Channels of each stage.
        depths: Convolutions in each stage.
        stem_kernel: The side of the patches that the first convolution sees.
        stem_stride: The first convolution's stride. 2 leaves all later layers a quarter of the work.
        stem_padding: Pixels of zeros around the image.
        stem_width: The first convolution's filters. None means two for each value of a patch.
        first_kernel: The side of the next convolution. All later ones have 3.
        activation: The activation function.
        logit_scale: The logits are multiplied by this over the last width.
    """

    def __init__(
        self,
        num_classes: PositiveInt,
        in_channels: PositiveInt = 3,
        widths: Sequence[PositiveInt] = (64, 256, 256),
        depths: Sequence[PositiveInt] = (2, 2, 2),
        stem_kernel: PositiveInt = 2,
        stem_stride: PositiveInt = 1,
        stem_padding: Count = 0,
        stem_width: PositiveInt | None = None,
        first_kernel: PositiveInt = 3,
        activation: Literal["gelu", "relu"] = "gelu",
        logit_scale: Positive = 1.0,
    ) -> None:
        super().__init__()
        if not widths or len(widths) != len(depths):
            raise InputError(
                f"'model.widths' and 'model.depths' need an entry for each stage, but have {len(widths)} "
                f"and {len(depths)}."
            )
        inputs = stem_width or 2 * in_channels * stem_kernel**2
        self.stem = nn.Conv2d(in_channels, inputs, stem_kernel, stem_stride, stem_padding)
        self.activation = _activation(activation)
        self.stages = nn.Sequential()
        for width, depth in zip(widths, depths, strict=True):
            self.stages.append(_stage(inputs, width, depth, 3 if len(self.stages) else first_kernel, activation))
            inputs = width
        self.head = nn.Linear(inputs, num_classes, bias=False)
        with torch.no_grad():
            self.head.weight /= self.head.weight.std()
        self._scale = logit_scale / inputs
        smallest = 2 ** len(widths) + 1 - first_kernel % 2  # what the stem must leave
        self._min_side = (smallest - 1) * stem_stride + stem_kernel - 2 * stem_padding

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map (batch, in_channels, height, width) images to (batch, num_classes) logits."""
        if not torch.jit.is_tracing() and min(images.shape[2:]) < self._min_side:
            raise InputError(
                f"This Airbench needs images of at least {self._min_side} pixels a side, and got "
                f"{images.shape[2]}x{images.shape[3]}. Use larger ones, or fewer stages in 'model.widths'."
            )
        features = self.stages(self.activation(self.stem(images)))
        return self.head(features.amax((2, 3)) * self._scale)


def _stage(inputs: int, width: int, depth: int, kernel: int, activation: str) -> nn.Sequential:
    # Pooling first leaves BatchNorm and the activation a quarter of the pixels.
    first = nn.Conv2d(inputs, width, kernel, padding=(kernel - 1) // 2, bias=False)
    layers = [first, nn.MaxPool2d(2), _norm(width), _activation(activation)]
    for _ in range(depth - 1):
        layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), _norm(width), _activation(activation)]
    return nn.Sequential(*layers)


def _norm(width: int) -> nn.Module:
    """Build a BatchNorm whose scale stays 1, and whose statistics adapt within a run of a few hundred steps."""
    norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm


def _activation(name: str) -> nn.Module:
    return nn.GELU() if name == "gelu" else nn.ReLU(inplace=True)
