"""A small DCGAN (Radford, Metz and Chintala, 2015), for images of any size."""

import math

import torch
from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.utils.errors import InputError

_SMALLEST_SIDE = 7  # the feature maps are halved until they are no larger
_GROUPS = 8


class DCGAN(nn.Module):
    """Turns noise of shape (batch, latent_size) into images with values from -1 to 1.

    GroupNorm stands in for the paper's BatchNorm, whose statistics would make the update depend on microbatches
    and ranks.
    """

    def __init__(self, input_shape: list[int], latent_size: PositiveInt = 64, width: PositiveInt = 32) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < 4:
            raise InputError(f"DCGAN needs images (channels, height, width) of 4 pixels or more, not {input_shape}.")
        self.input_shape, self.latent_size, self.width = list(input_shape), latent_size, width
        channels, sizes = [input_shape[0]], [tuple(input_shape[1:])]
        while len(sizes) == 1 or (max(sizes[-1]) > _SMALLEST_SIDE and min(sizes[-1]) > 1):
            channels.append(width * min(8, 2 ** (len(sizes) - 1)))
            sizes.append(tuple(side // 2 for side in sizes[-1]))
        deepest = (channels[-1], *sizes[-1])

        up: list[nn.Module] = [nn.Linear(latent_size, math.prod(deepest)), nn.Unflatten(1, deepest)]
        for level in reversed(range(1, len(sizes))):
            height, breadth = sizes[level - 1]
            grow = nn.ConvTranspose2d(channels[level], channels[level - 1], 4, 2, 1, (height % 2, breadth % 2))
            up += [_norm(channels[level]), nn.ReLU(), grow]
        down: list[nn.Module] = []
        for level in range(1, len(sizes)):
            shrink = nn.Conv2d(channels[level - 1], channels[level], 4, 2, 1)
            down += [shrink, *([_norm(channels[level])] if level > 1 else []), nn.LeakyReLU(0.2)]
        self.generator = nn.Sequential(*up, nn.Tanh())
        self.discriminator = nn.Sequential(*down, nn.Flatten(), nn.Linear(math.prod(deepest), 1))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        return self.generator(noise)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(_GROUPS, channels), channels)
