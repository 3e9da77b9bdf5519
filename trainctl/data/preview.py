"""A picture of training images as the model gets them."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, PngImagePlugin

from trainctl.core.data import DataModule
from trainctl.core.draws import Draws, address, seed_cpu
from trainctl.core.errors import InputError
from trainctl.core.info import DataInfo
from trainctl.data.decode import UnreadableImage
from trainctl.loading.streams import is_stream

_SAMPLES, _ACROSS, _SIDE, _CAPTION, _GAP = 32, 8, 128, 16, 4
_MAKER = "trainctl check"


def draw_batch(data: DataModule, seed: int) -> Image.Image | None:
    """None if the inputs are not images."""
    dataset, shape = data.datasets.get("train"), data.info.input_shape or []
    if dataset is None or is_stream(dataset) or len(shape) != 3 or shape[0] not in (1, 3):
        return None
    samples = []
    for index in np.random.default_rng(address(seed, "picture")).permutation(len(dataset))[:_SAMPLES].tolist():
        seed_cpu(address(seed, "picture", index))
        with suppress(UnreadableImage):  # the scan lists it
            samples.append(dataset[index])
    if not samples:
        return None
    batch = data.transform(data.collate(samples), Draws((seed, "picture"), 0, len(samples), len(samples)))
    if not isinstance(batch, tuple | list):
        return None
    images = batch[0].get("pixel_values") if isinstance(batch[0], Mapping) else batch[0]
    if not isinstance(images, torch.Tensor):
        return None
    labelled = len(batch) > 1 and not isinstance(batch[1], Mapping)
    captions = [_caption(target, data.info) for target in batch[1]] if labelled else [""] * len(images)
    return _grid(_visible(images.float(), data.info.preprocessing), captions)


def save_picture(picture: Image.Image, path: Path | None) -> Path:
    """It replaces an earlier picture of ours, and no other file."""
    if path is None:
        names = (Path("trainctl-check.png" if number == 1 else f"trainctl-check-{number}.png") for number in count(1))
        path = next(name for name in names if _is_free(name))
    elif not _is_free(path):
        raise InputError(f"{path} exists, and is not a picture from `trainctl check`. Choose another --picture.")
    details = PngImagePlugin.PngInfo()
    details.add_text("Software", _MAKER)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "PNG", pnginfo=details)
    return path


def _is_free(path: Path) -> bool:
    if not path.exists():
        return not path.is_symlink()
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _MAKER
    return False


def _visible(images: torch.Tensor, preprocessing: Mapping[str, Any]) -> np.ndarray:
    if "mean" in preprocessing:
        mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = images * std + mean
    else:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    return (images.clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()


def _caption(target: Any, info: DataInfo) -> str:
    if not isinstance(target, torch.Tensor):
        return str(target)
    values, classes = target.flatten().tolist(), info.classes or []
    if info.extra.get("label_type") == "multi" and len(values) == len(classes):
        return ", ".join(name for name, value in zip(classes, values, strict=True) if value)
    if len(values) == 1 and values[0] in range(len(classes)):
        return classes[int(values[0])]
    return ", ".join(f"{value:.4g}" for value in values) if len(values) < 5 else ""


def _grid(images: np.ndarray, captions: list[str]) -> Image.Image:
    scale = _SIDE / max(images.shape[1:3])
    width, height = (max(1, round(side * scale)) for side in (images.shape[2], images.shape[1]))
    across, down = _SIDE + _GAP, height + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (min(len(images), _ACROSS) * across + _GAP, -(-len(images) // _ACROSS) * down + _GAP), "white"
    )
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    for index, (pixels, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (_SIDE, height + _CAPTION), "white")
        cell.paste(Image.fromarray(pixels).resize((width, height), resampling))
        ImageDraw.Draw(cell).text((1, height + 2), caption[:40], fill="black")
        sheet.paste(cell, (_GAP + index % _ACROSS * across, _GAP + index // _ACROSS * down))
    return sheet
