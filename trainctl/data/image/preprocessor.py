"""From an image file to a model's input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.image.batch_transforms import Normalize
from trainctl.data.image.decode import ImageSource, PixelRanges, decode
from trainctl.data.image.grid import to_pil_images
from trainctl.data.io.folders import IMAGE_SUFFIXES
from trainctl.utils.errors import InputError


class ImagePreprocessor(Preprocessor):
    """Decodes, resizes and normalises images. The model gets floats of shape (batch, channels, height, width).

    Args:
        settings: The `preprocessing` of the data's description, with `size`, `channels`, `mean` and `std`.
    """

    input_name = "image"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.fields = (InputField("image", "image", IMAGE_SUFFIXES, settings.get("columns", {}).get("image")),)
        self.pixel_ranges: PixelRanges | None = settings.get("pixel_ranges")
        self._normalise = Normalize(settings["mean"], settings["std"])

    def encode(self, image: ImageSource | None = None) -> dict[str, Any]:
        if image is None:
            raise InputError("The model needs an image.")
        return {"image": self.pixels(image)}

    def pixels(self, image: ImageSource) -> np.ndarray:
        """Decode an image to uint8 of shape (height, width, channels)."""
        settings = self.settings
        height, width = self.decoded_size
        crop_mode = settings.get("crop_mode", "center")
        border = [round(255 * value) for value in settings["mean"]] if crop_mode == "border" else None
        return decode(
            image,
            settings["channels"],
            (height, width),
            settings.get("crop_ratio", 1.0),
            settings.get("interpolation", "bilinear"),
            crop_mode,
            border,
            self.pixel_ranges,
        )

    @property
    def decoded_size(self) -> list[int]:
        """The height and width on the CPU. Small images are scaled up on the device, and all must take that way."""
        return self.settings.get("stored_size", self.settings["size"])

    def collate(self, samples: Sequence[dict[str, Any]]) -> torch.Tensor:
        """Stack the images. They stay uint8, a quarter of the bytes to move."""
        return torch.from_numpy(np.stack([sample["image"] for sample in samples])).permute(0, 3, 1, 2)

    def to_model(self, inputs: torch.Tensor) -> torch.Tensor:
        images = self._normalise(inputs)
        size = self.settings["size"]
        if list(images.shape[2:]) not in (size, self.settings.get("train_size")):
            images = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])
        return images

    def accept(self, batch: torch.Tensor) -> torch.Tensor:
        """Raw uint8 pixels are normalised."""
        if batch.ndim != 4 or batch.shape[1] != self.settings["channels"]:
            shape = ", ".join(map(str, (self.settings["channels"], *self.settings["size"])))
            raise InputError(
                f"A batch of images has shape [count, {shape}], not {list(batch.shape)}. "
                "To have a picture preprocessed, pass it as a PIL image."
            )
        return self.to_model(batch) if batch.dtype is torch.uint8 else batch.float()

    def example(self, count: int, length: int = 8) -> torch.Tensor:
        rng = np.random.default_rng(count)
        height, width = self.decoded_size
        samples = [{"image": self.random_pixels(height, width, rng)} for _ in range(count)]
        return self.to_model(self.collate(samples))

    def random_pixels(self, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
        """Draw noise within a random range of brightness, so that a model's outputs differ between images."""
        darkest, lightest = sorted(rng.integers(256, size=2))
        return rng.integers(darkest, lightest + 1, (height, width, self.settings["channels"]), dtype=np.uint8)

    def decode(self, inputs: torch.Tensor) -> dict[str, Any]:
        return {"image": to_pil_images(inputs, self.settings)[0]}


def wanted_by(model: nn.Module, channels: int, keep_size: bool) -> dict[str, Any]:
    """Return the preprocessing that a pretrained model names, as far as it applies."""
    published = getattr(model, "preprocessing", None)
    if not isinstance(published, Mapping):
        return {}
    wanted = {key: published[key] for key in ("crop_ratio", "crop_mode", "interpolation") if key in published}
    if "size" in published and not keep_size:
        wanted["size"] = list(published["size"])
    for key in {"mean", "std"} & published.keys():
        values = [float(value) for value in published[key]]
        wanted[key] = values if len(values) == channels else [sum(values) / len(values)] * channels
    return dict(sorted(wanted.items()))
