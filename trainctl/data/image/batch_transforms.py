"""Cropping, flipping and normalising whole batches of uint8 images, on their device."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch

from trainctl.core.draws import Draws
from trainctl.core.schema import Count
from trainctl.utils.errors import InputError


@dataclass(frozen=True)
class Augment:
    crop: bool = False
    flip: bool | Literal["alternate"] = False
    """With `alternate`, an image is mirrored in every second epoch, so that any two in a row show both its sides."""
    padding: Count | None = None
    """How far a crop may shift the image, in pixels; by default an eighth of its side."""
    padding_mode: Literal["zeros", "reflect"] = "zeros"


def crop_and_flip(images: torch.Tensor, augment: Augment, draws: Draws) -> torch.Tensor:
    """Each image is shifted by its own amount, and mirrored by its own coin."""
    count, _, height, width = images.shape
    pad = 0 if not augment.crop else min(height, width) // 8 if augment.padding is None else augment.padding
    if not pad and not augment.flip:
        return images
    if augment.padding_mode == "reflect" and pad >= min(height, width):
        raise InputError(f"'data.augment.padding' is {pad}, too much to reflect in a {height}x{width} image.")
    drawn = draws.uniform(3)
    shifts = (drawn[:, :2] * (2 * pad + 1)).long().clamp_(max=2 * pad)
    mirrored = _alternating(draws) if augment.flip == "alternate" else (drawn[:, 2] < 0.5) & bool(augment.flip)
    if images.is_cuda:
        return gathered(images, pad, augment.padding_mode, shifts, mirrored)
    if pad:
        images = _shifted(images, pad, augment.padding_mode, shifts)
    if augment.flip:
        # Whole images are picked from both versions, which is faster than `where`, value by value.
        picks = _to_device_of(images, torch.arange(count) + count * mirrored)
        images = torch.cat([images, images.flip(3)]).index_select(0, picks)
    return images


def gathered(images: torch.Tensor, pad: int, mode: str, shifts: torch.Tensor, mirrored: torch.Tensor) -> torch.Tensor:
    """Crop and mirror by picking each image's rows and then its columns. It takes a GPU the fewest kernels."""
    count, channels, height, width = images.shape
    choices = _to_device_of(images, torch.stack([shifts[:, 0], shifts[:, 1] + (2 * pad + 1) * mirrored]))
    rows = _sources(height, pad, mode, images.device).index_select(0, choices[0])
    columns = _sources(width, pad, mode, images.device).index_select(0, choices[1])
    if pad and mode == "zeros":
        images = torch.nn.functional.pad(images, [0, 1, 0, 1])
    if pad:
        images = images.gather(2, rows[:, None, :, None].expand(count, channels, height, images.shape[3]))
    return images.gather(3, columns[:, None, None, :].expand(count, channels, height, width))


@lru_cache(maxsize=16)
def _sources(side: int, pad: int, mode: str, device: torch.device) -> torch.Tensor:
    """Where each pixel along a side comes from: a row for each shift, and then the same rows mirrored.

    Outside the image that is the reflected pixel, or else `side`, where the caller adds zeros.
    """
    places = torch.arange(-pad, pad + 1)[:, None] + torch.arange(side)
    if mode == "reflect":
        places = side - 1 - (side - 1 - places.abs()).abs()
    else:
        places = places.masked_fill((places < 0) | (places >= side), side)
    return torch.cat([places, places.flip(1)]).to(device)


def _shifted(images: torch.Tensor, pad: int, mode: str, shifts: torch.Tensor) -> torch.Tensor:
    """A row of a crop is a run of bytes in the padded batch, so it is copied in one piece."""
    count, channels, height, width = images.shape
    padded = torch.nn.functional.pad(images, [pad] * 4, "constant" if mode == "zeros" else mode).contiguous()
    tall, wide = padded.shape[2:]
    corners = _to_device_of(images, (torch.arange(count) * channels * tall + shifts[:, 0]) * wide + shifts[:, 1])
    rows = torch.arange(0, channels * tall * wide, wide, device=images.device).view(channels, tall)[:, :height]
    starts = corners[:, None] + rows.reshape(-1)
    return padded.view(-1).unfold(0, width, 1).index_select(0, starts.view(-1)).view(images.shape)


def _alternating(draws: Draws) -> torch.Tensor:
    """Each sample has one coin for the whole run, and the epoch turns it over."""
    return torch.from_numpy((draws.per_sample("flip") < 0.5) ^ bool(draws.epoch % 2))


def _to_device_of(images: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return indices.to(images.device, non_blocking=images.is_cuda)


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
