"""Display of a model's input images in a captioned grid."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from trainctl.core.info import DataInfo

_COLUMNS = 8
_LARGE_COLUMNS = 4
_MAX_LINES = 6
# In pixels:
_SIDE = 128
LARGE_SIDE = 320
_LINE_HEIGHT = 12
_GAP = 4


def to_pil_images(images: torch.Tensor, preprocessing: Mapping[str, Any]) -> list[Image.Image]:
    """Convert a batch of shape (batch, 1 or 3, height, width) to RGB images.

    Normalization is undone if `preprocessing` describes it. Otherwise the values are stretched to the full range.
    """
    images = images.detach().cpu().float().nan_to_num()
    if "mean" in preprocessing:
        mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = images * std + mean
    else:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    pixels = (images.clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [Image.fromarray(array) for array in pixels.numpy()]


def label_text(target: Any, info: DataInfo) -> str:
    """Return one sample's label as text, or `""` for a target with too many values to show."""
    if not isinstance(target, torch.Tensor):
        return str(target)
    values = target.flatten().tolist()
    classes = info.classes or []
    if info.extra.get("label_type") == "multi" and len(values) == len(classes):
        return ", ".join(name for name, value in zip(classes, values, strict=True) if value)
    if len(values) == 1 and values[0] in range(len(classes)):
        return classes[int(values[0])]
    return ", ".join(f"{value:.4g}" for value in values) if len(values) < 5 else ""


def image_grid(images: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Arrange the images in rows, each above as much of its caption as fits. Large images get larger cells."""
    is_large = all(max(image.size) >= LARGE_SIDE for image in images)
    side = LARGE_SIDE if is_large else _SIDE
    per_row = _LARGE_COLUMNS if is_large else _COLUMNS
    font = ImageFont.load_default()
    scaled = [_scaled(image, side) for image in images]
    texts = [_wrapped(caption, font, side) for caption in captions]
    height = max(image.height for image in scaled)
    text_height = max(1, *map(len, texts)) * _LINE_HEIGHT + _GAP
    x_step = side + _GAP
    y_step = height + text_height + _GAP
    columns = min(len(images), per_row)
    rows = math.ceil(len(images) / per_row)
    sheet = Image.new("RGB", (columns * x_step + _GAP, rows * y_step + _GAP), "white")
    for index, (image, lines) in enumerate(zip(scaled, texts, strict=True)):
        cell = Image.new("RGB", (side, height + text_height), "white")
        cell.paste(image, (0, height - image.height))
        for number, line in enumerate(lines):
            ImageDraw.Draw(cell).text((1, height + 2 + number * _LINE_HEIGHT), line, fill="black", font=font)
        row, column = divmod(index, per_row)
        sheet.paste(cell, (_GAP + column * x_step, _GAP + row * y_step))
    return sheet


def _scaled(image: Image.Image, side: int) -> Image.Image:
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.convert("RGB").resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def _wrapped(caption: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, side: int) -> list[str]:
    """Wrap a caption to the width of a cell, and return its first lines."""
    lines: list[str] = []
    for paragraph in caption[:400].splitlines():
        lines.append("")
        for word in paragraph.split():
            if lines[-1] and font.getlength(f"{lines[-1]} {word}") > side - 2:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines[:_MAX_LINES]
