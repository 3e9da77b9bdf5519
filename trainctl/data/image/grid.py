"""A model's input images, made fit to look at."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from trainctl.core.info import DataInfo

_ACROSS, _SIDE, _LINE, _GAP = 8, 128, 12, 4
_MOST_LINES = 6


def visible(images: torch.Tensor, preprocessing: Mapping[str, Any]) -> list[Image.Image]:
    """A batch with 1 or 3 channels, in its true colours where the data says how it was normalised."""
    images = images.detach().cpu().float().nan_to_num()
    if "mean" in preprocessing:
        mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = images * std + mean
    else:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    pixels = (images.clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [Image.fromarray(each) for each in pixels.numpy()]


def label_text(target: Any, info: DataInfo) -> str:
    """One sample's label in words. Empty for one that is too large to spell out."""
    if not isinstance(target, torch.Tensor):
        return str(target)
    values, classes = target.flatten().tolist(), info.classes or []
    if info.extra.get("label_type") == "multi" and len(values) == len(classes):
        return ", ".join(name for name, value in zip(classes, values, strict=True) if value)
    if len(values) == 1 and values[0] in range(len(classes)):
        return classes[int(values[0])]
    return ", ".join(f"{value:.4g}" for value in values) if len(values) < 5 else ""


def contact_sheet(images: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """The images in rows of eight, each above as much of its caption as fits."""
    font = ImageFont.load_default()
    scaled, texts = [_scaled(image) for image in images], [_wrapped(caption, font) for caption in captions]
    height = max(image.height for image in scaled)
    text_height = max(1, *map(len, texts)) * _LINE + _GAP
    across, down = _SIDE + _GAP, height + text_height + _GAP
    size = (min(len(images), _ACROSS) * across + _GAP, -(-len(images) // _ACROSS) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, (image, lines) in enumerate(zip(scaled, texts, strict=True)):
        cell = Image.new("RGB", (_SIDE, height + text_height), "white")
        cell.paste(image, (0, height - image.height))
        for number, line in enumerate(lines):
            ImageDraw.Draw(cell).text((1, height + 2 + number * _LINE), line, fill="black", font=font)
        sheet.paste(cell, (_GAP + index % _ACROSS * across, _GAP + index // _ACROSS * down))
    return sheet


def _scaled(image: Image.Image) -> Image.Image:
    scale = _SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.convert("RGB").resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def _wrapped(caption: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> list[str]:
    lines: list[str] = []
    for paragraph in caption[:400].splitlines():
        lines.append("")
        for word in paragraph.split():
            if lines[-1] and font.getlength(f"{lines[-1]} {word}") > _SIDE - 2:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines[:_MOST_LINES]
