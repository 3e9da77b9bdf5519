"""The quickstart's network."""

import torch
from torch import nn

from trainctl.core.schema import Fraction, PositiveInt

_GRID = 4  # the side of the feature map that the head sees


class SmallCNN(nn.Module):
    """Three convolutions and a linear head, for images of any size.

    Args:
        num_classes: The number of outputs.
        in_channels: The images' channels.
        width: Channels of the first convolution. The others have 2 and 4 times as many.
        dropout: The dropout rate before the head.
    """

    def __init__(
        self, num_classes: PositiveInt, in_channels: PositiveInt = 3, width: PositiveInt = 16, dropout: Fraction = 0.2
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_block(in_channels, width, pool=True),
            *_block(width, 2 * width, pool=True),
            *_block(2 * width, 4 * width, pool=False),
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(4 * width * _GRID * _GRID, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map (batch, in_channels, height, width) images to (batch, num_classes) logits."""
        return self.head(self.dropout(_to_grid(self.features(images)).flatten(1)))


def _block(inputs: int, outputs: int, pool: bool) -> list[nn.Module]:
    # Pooling first leaves BatchNorm and ReLU a quarter of the pixels.
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(outputs), nn.ReLU()]


def _to_grid(features: torch.Tensor) -> torch.Tensor:
    """Average down to a fixed grid. Adaptive pooling would do, but MPS, ONNX and CUDA's deterministic mode lack it."""
    height, width = features.shape[2:]
    rows = -(-height // _GRID)
    columns = -(-width // _GRID)
    padded = nn.functional.pad(features, (0, columns * _GRID - width, 0, rows * _GRID - height))
    return nn.functional.avg_pool2d(padded, (rows, columns))
