"""A picture of training images as the model gets them."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from trainctl.core.batch import Batch, rows
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws, address, seed_cpu
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import Preprocessor
from trainctl.data.image.decode import UnreadableImage
from trainctl.data.image.grid import image_grid, label_text, to_pil_images
from trainctl.data.preprocessors import preprocessor_for, takes_raw_inputs
from trainctl.loading.streams import is_stream
from trainctl.utils.errors import InputError

_MAX_SAMPLES = 32
_MAX_DRAWN = 16
_SOFTWARE_TAG = "trainctl check"  # in the PNG's metadata, to tell these pictures from other files


def draw_batch(data: DataModule, seed: int) -> Image.Image | None:
    """Return a grid of random augmented training images with their labels, or None if the inputs are not images."""
    dataset = data.datasets.get("train")
    shape = data.info.input_shape or []
    if dataset is None or is_stream(dataset) or len(shape) != 3 or shape[0] not in (1, 3):
        return None
    samples = []
    order = np.random.default_rng(address(seed, "picture")).permutation(len(dataset))
    for index in order[:_MAX_SAMPLES].tolist():
        seed_cpu(address(seed, "picture", index))
        with suppress(UnreadableImage):  # `trainctl check` lists damaged files separately
            samples.append(dataset[index])
    if not samples:
        return None
    batch = data.transform(data.collate(samples), Draws((seed, "picture"), 0, len(samples), len(samples)))
    if not isinstance(batch, tuple | list):
        return None
    if pictures := _drawn_targets(data.info, batch, min(len(samples), _MAX_DRAWN)):
        return image_grid(pictures, [""] * len(pictures))
    images = batch[0].get("pixel_values") if isinstance(batch[0], Mapping) else batch[0]
    if not isinstance(images, torch.Tensor):
        return None
    labelled = len(batch) > 1 and not isinstance(batch[1], Mapping)
    captions = [label_text(target, data.info) for target in batch[1]] if labelled else [""] * len(images)
    return image_grid(to_pil_images(images, data.info.preprocessing), captions)


def _drawn_targets(info: DataInfo, batch: Batch, count: int) -> list[Image.Image]:
    """Return the first samples with their targets drawn on them, or none if the preprocessor does not draw targets."""
    preprocessor = preprocessor_for(info) if takes_raw_inputs(info) else None
    if preprocessor is None or type(preprocessor).draw_target is Preprocessor.draw_target:
        return []
    samples = (rows(batch, index, index + 1) for index in range(count))
    pictures = (preprocessor.draw_target(sample[0], sample[1], info.classes or []) for sample in samples)
    return [picture for picture in pictures if picture is not None]


def save_picture(picture: Image.Image, path: Path | None) -> Path:
    """Write the picture as a PNG at `path`, or else under a default name, and return where it is.

    It may replace an earlier picture from `trainctl check`, but no other file.
    """
    if path is None:
        names = (Path("trainctl-check.png" if number == 1 else f"trainctl-check-{number}.png") for number in count(1))
        path = next(name for name in names if _may_write(name))
    elif not _may_write(path):
        raise InputError(f"{path} exists, and is not a picture from `trainctl check`. Choose another --picture.")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", _SOFTWARE_TAG)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "PNG", pnginfo=metadata)
    return path


def _may_write(path: Path) -> bool:
    """Return whether the path is unused, or holds an earlier picture from `trainctl check`."""
    if not path.exists():
        return not path.is_symlink()
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE_TAG
    return False
