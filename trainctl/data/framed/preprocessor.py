"""From a photo of any size to a model's input that remembers that size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.framed.frame import Placement, Size, fitted
from trainctl.data.image.batch_transforms import Normalize
from trainctl.data.image.decode import ImageSource, open_image, upright_size
from trainctl.data.image.grid import to_pil_images
from trainctl.data.io.folders import IMAGE_SUFFIXES
from trainctl.utils.errors import InputError

Inputs = dict[str, Any]
"""`pixel_values` of shape (batch, 3, height, width), and lists of each photo's own `width` and `height`.

`source` has the whole photo where a task may want to look at it again, and otherwise None. Lists stay on the CPU, so
reading them never waits for the device.
"""


class FramePreprocessor(Preprocessor):
    """Scales a photo to fit the frame, pads it on the right or at the bottom, and normalises it.

    Args:
        settings: The `preprocessing` of the data's description, with `size`, `mean` and `std`.
    """

    input_name = "image"
    fields = (InputField("image", "image", IMAGE_SUFFIXES),)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        height, width = settings["size"]
        self.frame: Size = (width, height)
        self._normalise = Normalize(settings["mean"], settings["std"])

    def open(self, image: ImageSource, at_least: int | None = None) -> Image.Image:
        """Decode a photo as upright RGB. A JPEG may come at a smaller scale, with sides of `at_least`."""
        return open_image(image, 3, at_least, self.settings["pixel_ranges"])

    def encode(self, image: ImageSource | None = None) -> dict[str, Any]:
        if image is None:
            raise InputError("The model needs an image.")
        size = upright_size(image)
        pixels = Placement.whole(size, self.frame).pixels(self.open(image, max(self.frame)))
        return {"image": pixels, "size": size}

    def collate(self, samples: Sequence[dict[str, Any]]) -> Inputs:
        """Stack the images. They stay uint8, a quarter of the bytes to move."""
        pixels = torch.from_numpy(np.stack([sample["image"] for sample in samples]))
        return {
            "pixel_values": pixels.permute(0, 3, 1, 2),
            "width": [sample["size"][0] for sample in samples],
            "height": [sample["size"][1] for sample in samples],
            "source": [sample.get("source") for sample in samples],
        }

    def to_model(self, inputs: Inputs) -> Inputs:
        return inputs | {"pixel_values": self._normalise(inputs["pixel_values"])}

    def accept(self, batch: torch.Tensor) -> Any:
        """Take each image of the batch for a photo of the frame's size. Raw uint8 pixels are normalised."""
        width, height = self.frame
        if list(batch.shape[1:]) != [3, height, width]:
            raise InputError(
                f"A batch of images has shape [count, 3, {height}, {width}], not {list(batch.shape)}. "
                "To have a picture preprocessed, pass it as a PIL image."
            )
        count = len(batch)
        pixels = self._normalise(batch) if batch.dtype is torch.uint8 else batch.float()
        return {"pixel_values": pixels, "width": [width] * count, "height": [height] * count, "source": [None] * count}

    def example(self, count: int, length: int = 8) -> Inputs:
        width, height = self.frame
        noise = np.random.default_rng(count).integers(256, size=(count, 3, height, width), dtype=np.uint8)
        return self.accept(torch.from_numpy(noise))

    def decode(self, inputs: Inputs) -> dict[str, Any]:
        (size,) = photo_sizes(inputs)
        framed = to_pil_images(inputs["pixel_values"], self.settings)[0]
        return {"image": framed.crop((0, 0, *fitted(size, self.frame))), "size": size}


def photo_sizes(inputs: Inputs) -> list[Size]:
    """Return the size of each photo of a batch."""
    return list(zip(inputs["width"], inputs["height"], strict=True))
