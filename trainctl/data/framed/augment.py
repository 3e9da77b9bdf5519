"""The augmentation of a photo with its annotation. It draws from NumPy's global RNG, seeded for each sample."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from PIL import Image, ImageEnhance

from trainctl.core.schema import Fraction, Range
from trainctl.data.framed.frame import Placement, Size, fitted

Zoom = Annotated[float, Range(0.1, 10)]


@dataclass(frozen=True)
class JointAugment:
    """The options of the augmentation.

    Args:
        flip: Mirror half of the images from left to right.
        vertical_flip: Mirror half of them from top to bottom.
        zoom: The range of a factor on the image's size. What then overflows the frame is cropped at a random place.
        color: How far brightness, contrast and saturation each vary, as a fraction.
    """

    flip: bool = False
    vertical_flip: bool = False
    zoom: tuple[Zoom, Zoom] | None = None
    color: Fraction = 0.0

    def placement(self, photo: Size, frame: Size) -> Placement:
        """Draw where a photo lies in the frame."""
        zoom, across, down, mirror, upend = np.random.random(5).tolist()
        flips = (self.flip and mirror < 0.5, self.vertical_flip and upend < 0.5)
        if self.zoom is None:
            return Placement.whole(photo, frame)._replace(flips=flips)
        low, high = self.zoom
        scaled = fitted(photo, frame, low * (high / low) ** zoom)
        offset = (round(across * (frame[0] - scaled[0])), round(down * (frame[1] - scaled[1])))
        return Placement(frame, photo, scaled, offset, flips)

    def recolored(self, pixels: np.ndarray) -> np.ndarray:
        """Vary the colours of uint8 pixels of shape (height, width, 3)."""
        if not self.color:
            return pixels
        image = Image.fromarray(pixels)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(np.random.uniform(1 - self.color, 1 + self.color))
        return np.array(image)
