"""The preprocessor of a segmentation model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainctl.data.framed.preprocessor import FramePreprocessor, Inputs
from trainctl.data.image.decode import ImageSource
from trainctl.data.image.overlays import draw_mask, legible, palette_mask

VOID = 255
"""In a target mask, a pixel that counts in no loss and no score."""


class MaskPreprocessor(FramePreprocessor):
    """Also passes on a photo that is larger than the training photos were, so that the task can cut it into tiles."""

    def encode(self, image: ImageSource | None = None) -> dict[str, Any]:
        sample = super().encode(image)
        if image is not None and np.greater(sample["size"], self.settings["photo_size"]).any():
            # The file's contents are small beside its pixels, and can go to another process.
            sample["source"] = image if isinstance(image, bytes | Image.Image) else Path(image).read_bytes()
        return sample

    def mask_image(self, classes: np.ndarray) -> Image.Image:
        """Return uint8 class indices as a palette image, in the data's own colours if it has any."""
        return palette_mask(classes, self.settings.get("colours", ()))

    def draw_target(self, inputs: Inputs, targets: Any, classes: Sequence[str]) -> Image.Image:
        image = self.decode(inputs)["image"]
        mask = targets["mask"][0, : image.height, : image.width].cpu().numpy()
        return draw_mask(legible(image), self.mask_image(mask), classes)
