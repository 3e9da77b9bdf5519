"""Pillow's image operations on batches, with a strength for each image.

Images are floats holding whole numbers from 0 to 255, and a strength has shape (batch, 1, 1, 1). torchvision has
these too, but with one strength for the whole batch, so only those without a strength are taken from it.
"""

import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as vision


def autocontrast(images: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return vision.autocontrast(images.byte()).float()


def equalize(images: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return vision.equalize(images.byte()).float()


def posterize(images: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    step = torch.exp2(8 - bits).round()
    return (images / step).floor() * step


def solarize(images: torch.Tensor, threshold: torch.Tensor) -> torch.Tensor:
    return torch.where(images >= threshold, 255 - images, images)


def color(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return _enhance(_grey(images), images, factor)


def contrast(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return _enhance(_grey(images).mean((2, 3), keepdim=True).round(), images, factor)


def brightness(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return _enhance(0.0, images, factor)


def sharpness(images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    if min(images.shape[2:]) < 3:
        return images
    smooth = images.clone()  # the border stays as it is
    smooth[..., 1:-1, 1:-1] = ((9 * F.avg_pool2d(images, 3, 1) + 4 * images[..., 1:-1, 1:-1]) / 13).round()
    return _enhance(smooth, images, factor)


def warp(images: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Apply an affine transform to each image, with bilinear sampling and black outside.

    Each 2x3 matrix maps an output pixel's (x, y, 1) to the position that it is read from.
    """
    height, width = images.shape[2:]
    x = torch.arange(width, device=images.device).view(1, 1, -1) + 0.5
    y = torch.arange(height, device=images.device).view(1, -1, 1) + 0.5
    # No matrix product, which TF32 would round to a fraction of a pixel.
    a, b, c, d, e, f = matrices.reshape(-1, 6, 1, 1).unbind(1)
    grid = torch.stack([(a * x + b * y + c) * (2 / width) - 1, (d * x + e * y + f) * (2 / height) - 1], dim=-1)
    return F.grid_sample(images, grid, mode="bilinear", padding_mode="zeros", align_corners=False).round()


def _grey(images: torch.Tensor) -> torch.Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red + 0.587 * green + 0.114 * blue).round()


def _enhance(baseline: torch.Tensor | float, images: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Blend like Pillow's `ImageEnhance`: a factor of 0 gives `baseline`, 1 the image, and more extrapolates."""
    return (baseline + factor * (images - baseline)).clamp(0, 255).floor()
