"""Cropping, flipping and normalising whole batches of uint8 images, on their device."""

from dataclasses import dataclass

import torch

from trainctl.core.draws import Draws
from trainctl.core.schema import Count


@dataclass(frozen=True)
class Augment:
    crop: bool = False
    flip: bool = False
    padding: Count | None = None
    """How far a crop may shift the image, in pixels; by default an eighth of its side."""


def crop_and_flip(images: torch.Tensor, augment: Augment, draws: Draws) -> torch.Tensor:
    """Each image is shifted by its own amount, with black filling in, and mirrored by its own coin."""
    count, channels, height, width = images.shape
    pad = 0 if not augment.crop else min(height, width) // 8 if augment.padding is None else augment.padding
    if not pad and not augment.flip:
        return images
    drawn = draws.uniform(3).to(images.device, non_blocking=images.is_cuda)
    shifts = (drawn[:, :2] * (2 * pad + 1)).long().clamp_(max=2 * pad)
    rows = shifts[:, :1] + torch.arange(height, device=images.device)
    columns = shifts[:, 1:] + torch.arange(width, device=images.device)
    if augment.flip:
        columns = torch.where(drawn[:, 2:] < 0.5, columns.flip(1), columns)
    # One gather of whole pixels does both, and leaves the result channels-last.
    padded = torch.nn.functional.pad(images.permute(0, 2, 3, 1), (0, 0, pad, pad, pad, pad))
    rows = rows + torch.arange(count, device=images.device)[:, None] * (height + 2 * pad)
    pixels = rows[:, :, None] * (width + 2 * pad) + columns[:, None, :]
    picked = padded.reshape(-1, channels).index_select(0, pixels.reshape(-1))
    return picked.view(count, height, width, channels).permute(0, 3, 1, 2)


class Normalise:
    """From uint8, or floats in [0, 1], to floats with the given mean and deviation removed."""

    def __init__(self, mean: list[float], std: list[float]) -> None:
        self._mean, self._std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
        self._on: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.device not in self._on:
            self._on[images.device] = (self._mean * 255).to(images.device), (self._std * 255).to(images.device)
        mean, std = self._on[images.device]
        # Contiguous, because a model may call .view() on its input. Channels-last convolutions convert it themselves.
        scaled = images if images.dtype is torch.uint8 else images * 255
        return scaled.contiguous().float().sub_(mean).div_(std)
