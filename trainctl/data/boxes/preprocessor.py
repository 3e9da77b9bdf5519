"""The preprocessor of a detector."""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from trainctl.data.framed.preprocessor import FramePreprocessor, Inputs
from trainctl.data.image.overlays import draw_boxes, legible


class BoxPreprocessor(FramePreprocessor):
    """Gives pixels from 0 to 1, since torchvision's detectors normalise them themselves."""

    def draw_target(self, inputs: Inputs, targets: Any, classes: Sequence[str]) -> Image.Image:
        image = self.decode(inputs)["image"]
        count = targets["count"][0]
        pairs = zip(targets["labels"][0, :count].tolist(), targets["boxes"][0, :count].tolist(), strict=True)
        objects = [{"label": classes[label], "box": box} for label, box in pairs]
        return draw_boxes(legible(image), objects, classes, image.size)
