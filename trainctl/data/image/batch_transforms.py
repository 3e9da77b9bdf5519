"""Crops, flips and normalization of whole batches of uint8 images, on their device."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch

from trainctl.core.draws import Draws
from trainctl.core.schema import Count
from trainctl.data.image.effects import EffectOptions
from trainctl.utils.errors import InputError


@dataclass(frozen=True)
class Augment(EffectOptions):
    """The options for random crops and horizontal flips. It also takes the keys of `EffectOptions`, which come first.

    Args:
        crop: Whether to pad each image and crop it back to its size at a random offset.
        flip: Whether to mirror half of the images. With `alternate`, an image is mirrored in every second epoch, so
            any two consecutive epochs show it both ways.
        padding: How far a crop may shift the image, in pixels. By default, an eighth of its shorter side.
        padding_mode: What fills the padding.
    """

    crop: bool = False
    flip: bool | Literal["alternate"] = False
    padding: Count | None = None
    padding_mode: Literal["zeros", "reflect"] = "zeros"


def crop_and_flip(images: torch.Tensor, augment: Augment, draws: Draws) -> torch.Tensor:
    """Randomly shift and mirror each image of a batch of shape (batch, channels, height, width), independently."""
    count, _, height, width = images.shape
    pad = 0
    if augment.crop:
        pad = min(height, width) // 8 if augment.padding is None else augment.padding
    if not pad and not augment.flip:
        return images
    if augment.padding_mode == "reflect" and pad >= min(height, width):
        raise InputError(f"'data.augment.padding' is {pad}, too much to reflect in a {height}x{width} image.")
    uniform = draws.uniform(3)
    shifts = (uniform[:, :2] * (2 * pad + 1)).long().clamp_(max=2 * pad)
    if augment.flip == "alternate":
        mirrored = _alternating_flips(draws)
    elif augment.flip:
        mirrored = uniform[:, 2] < 0.5
    else:
        mirrored = torch.zeros(len(uniform), dtype=torch.bool)
    if images.is_cuda:
        return gather_crops(images, pad, augment.padding_mode, shifts, mirrored)
    if pad:
        images = _shifted(images, pad, augment.padding_mode, shifts)
    if augment.flip:
        # Whole images are picked from both versions, which is faster than `where`, value by value.
        picks = _to_device_of(images, torch.arange(count) + count * mirrored)
        images = torch.cat([images, images.flip(3)]).index_select(0, picks)
    return images


def gather_crops(
    images: torch.Tensor, pad: int, mode: str, shifts: torch.Tensor, mirrored: torch.Tensor
) -> torch.Tensor:
    """Crop and mirror by gathering each image's rows and then its columns, which launches the fewest GPU kernels.

    Args:
        images: A batch of shape (batch, channels, height, width).
        pad: The padding on each side, in pixels.
        mode: `zeros` or `reflect`.
        shifts: Each crop's top and left offset in the padded image, of shape (batch, 2), on the CPU.
        mirrored: Whether to mirror each image, of shape (batch,), on the CPU.
    """
    count, channels, height, width = images.shape
    choices = _to_device_of(images, torch.stack([shifts[:, 0], shifts[:, 1] + (2 * pad + 1) * mirrored]))
    rows = _source_indices(height, pad, mode, images.device).index_select(0, choices[0])
    columns = _source_indices(width, pad, mode, images.device).index_select(0, choices[1])
    if pad and mode == "zeros":
        images = torch.nn.functional.pad(images, [0, 1, 0, 1])
    if pad:
        images = images.gather(2, rows[:, None, :, None].expand(count, channels, height, images.shape[3]))
    return images.gather(3, columns[:, None, None, :].expand(count, channels, height, width))


@lru_cache(maxsize=16)
def _source_indices(side: int, pad: int, mode: str, device: torch.device) -> torch.Tensor:
    """Return the source index of each pixel along a side: a row for each shift, and then the same rows mirrored.

    Outside the image the index is that of the reflected pixel, or else `side`, where the caller pads with zeros.
    """
    indices = torch.arange(-pad, pad + 1)[:, None] + torch.arange(side)
    if mode == "reflect":
        indices = side - 1 - (side - 1 - indices.abs()).abs()
    else:
        indices = indices.masked_fill((indices < 0) | (indices >= side), side)
    return torch.cat([indices, indices.flip(1)]).to(device)


def _shifted(images: torch.Tensor, pad: int, mode: str, shifts: torch.Tensor) -> torch.Tensor:
    """Crop each padded image at its offset. A crop's row is contiguous in the padded batch, so it is copied at once."""
    count, channels, height, width = images.shape
    padded = torch.nn.functional.pad(images, [pad] * 4, "constant" if mode == "zeros" else mode).contiguous()
    padded_height, padded_width = padded.shape[2:]
    top_rows = torch.arange(count) * channels * padded_height + shifts[:, 0]
    corners = _to_device_of(images, top_rows * padded_width + shifts[:, 1])
    rows = torch.arange(0, channels * padded_height * padded_width, padded_width, device=images.device)
    rows = rows.view(channels, padded_height)[:, :height]
    starts = corners[:, None] + rows.reshape(-1)
    return padded.view(-1).unfold(0, width, 1).index_select(0, starts.view(-1)).view(images.shape)


def _alternating_flips(draws: Draws) -> torch.Tensor:
    """Return which samples to mirror. Each has one random bit for the whole run, which odd epochs invert."""
    return torch.from_numpy((draws.per_sample("flip") < 0.5) ^ bool(draws.epoch % 2))


def _to_device_of(images: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return indices.to(images.device, non_blocking=images.is_cuda)


class Normalize:
    """A transform from uint8 images, or floats in [0, 1], to normalized floats.

    Args:
        mean: Each channel's mean, on the scale from 0 to 1.
        std: Each channel's standard deviation, on that scale.
    """

    def __init__(self, mean: list[float], std: list[float]) -> None:
        self._mean = torch.tensor(mean).view(-1, 1, 1)
        self._std = torch.tensor(std).view(-1, 1, 1)
        self._by_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.device not in self._by_device:
            self._by_device[images.device] = (self._mean * 255).to(images.device), (self._std * 255).to(images.device)
        mean, std = self._by_device[images.device]
        # Contiguous, because a model may call .view() on its input. Channels-last convolutions convert it themselves.
        scaled = images if images.dtype is torch.uint8 else images * 255
        return scaled.contiguous().float().sub_(mean).div_(std)
