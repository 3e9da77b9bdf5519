"""A small DCGAN (Radford, Metz and Chintala, 2015), for images of any size."""

import math

import torch
from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.utils.errors import InputError

_SMALLEST_SIDE = 7  # the feature maps are halved until they are no larger
_GROUPS = 8


class DCGAN(nn.Module):
    """A convolutional `generator` and `discriminator`, for `task=gan`.

    GroupNorm stands in for the paper's BatchNorm, whose statistics would make the update depend on microbatches
    and ranks.

    Args:
        input_shape: An image's (channels, height, width).
        latent_size: The length of the noise vector for each image.
        width: Channels of the layers next to the image. They double as its sides halve.
    """

    def __init__(self, input_shape: list[int], latent_size: PositiveInt = 64, width: PositiveInt = 32) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < 4:
            raise InputError(f"DCGAN needs images (channels, height, width) of 4 pixels or more, not {input_shape}.")
        self.input_shape = list(input_shape)
        self.latent_size = latent_size
        self.width = width
        channels = [input_shape[0]]
        sizes = [tuple(input_shape[1:])]
        while len(sizes) == 1 or (max(sizes[-1]) > _SMALLEST_SIDE and min(sizes[-1]) > 1):
            channels.append(width * min(8, 2 ** (len(sizes) - 1)))
            sizes.append(tuple(side // 2 for side in sizes[-1]))
        deepest = (channels[-1], *sizes[-1])

        up: list[nn.Module] = [nn.Linear(latent_size, math.prod(deepest)), nn.Unflatten(1, deepest)]
        for level in reversed(range(1, len(sizes))):
            rows, columns = sizes[level - 1]
            upsample = nn.ConvTranspose2d(channels[level], channels[level - 1], 4, 2, 1, (rows % 2, columns % 2))
            up += [_norm(channels[level]), nn.ReLU(), upsample]
        down: list[nn.Module] = []
        for level in range(1, len(sizes)):
            down.append(nn.Conv2d(channels[level - 1], channels[level], 4, 2, 1))
            if level > 1:
                down.append(_norm(channels[level]))
            down.append(nn.LeakyReLU(0.2))
        self.generator = nn.Sequential(*up, nn.Tanh())
        self.discriminator = nn.Sequential(*down, nn.Flatten(), nn.Linear(math.prod(deepest), 1))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        """Map (batch, latent_size) noise to (batch, channels, height, width) images with values from -1 to 1."""
        return self.generator(noise)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(_GROUPS, channels), channels)
