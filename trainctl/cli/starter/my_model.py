"""A model is any function or class that makes an `nn.Module`."""

import torch
from torch import nn


class MyModel(nn.Module):
    """A small convolutional classifier. The annotations check the config's values.

    Args:
        num_classes: Filled in from the data.
        in_channels: Filled in from the data.
        width: The channels of the first convolution.
    """

    def __init__(self, num_classes: int, in_channels: int, width: int = 16) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(in_channels, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Linear(2 * width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (batch, classes) for images of shape (batch, channels, height, width)."""
        return self.head(self.features(images).amax((2, 3)))
