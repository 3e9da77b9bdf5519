"""A picture of training images as the model gets them."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from trainctl.core.data import DataModule
from trainctl.core.draws import Draws, address, seed_cpu
from trainctl.data.image.decode import UnreadableImage
from trainctl.data.image.grid import image_grid, label_text, to_pil_images
from trainctl.loading.streams import is_stream
from trainctl.utils.errors import InputError

_SAMPLES = 32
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
    captions = [label_text(target, data.info) for target in batch[1]] if labelled else [""] * len(images)
    return image_grid(to_pil_images(images, data.info.preprocessing), captions)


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
