"""The frame, which is the size of the model's input, and where a photo lies within it.

Every size here is (width, height), as in Pillow.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

Size = tuple[int, int]

PADDING = 114
"""The grey of the part of the frame that a photo leaves empty."""
_STRIDE = 32  # backbones halve an image five times
_SMALLEST_SIDE = 64


def choose_frame(photo_sizes: np.ndarray, long_side: float) -> Size:
    """Return a frame of about `long_side` in the proportions of most photos, whose sizes have shape (photos, 2)."""
    proportions = np.quantile(photo_sizes / photo_sizes.max(1, keepdims=True), 0.75, axis=0)
    width, height = (proportions / proportions.max() * rounded_up(long_side)).tolist()
    return rounded_up(width), rounded_up(height)


def rounded_up(side: float) -> int:
    """Return the next length that every backbone takes."""
    return max(_SMALLEST_SIDE, math.ceil(round(side) / _STRIDE) * _STRIDE)


def fitted(photo: Size, frame: Size, zoom: float = 1.0) -> Size:
    """Return the largest size in the photo's proportions that fits the frame, times `zoom`."""
    scale = zoom * min(frame[0] / photo[0], frame[1] / photo[1])
    return max(1, round(photo[0] * scale)), max(1, round(photo[1] * scale))


class Placement(NamedTuple):
    """How one photo is laid into the frame. The photo, its mask and its boxes all go through the same one.

    Attributes:
        frame: The frame's size.
        photo: The photo's own size.
        scaled: Its size in the frame.
        offset: Where its top left corner is. That is outside the frame if the photo is cropped.
        flips: Whether the frame is then mirrored from left to right, and from top to bottom.
    """

    frame: Size
    photo: Size
    scaled: Size
    offset: tuple[int, int] = (0, 0)
    flips: tuple[bool, bool] = (False, False)

    @classmethod
    def whole(cls, photo: Size, frame: Size) -> "Placement":
        """Fit all of the photo into the top left of the frame, as for evaluation and prediction."""
        return cls(frame, photo, fitted(photo, frame))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Place the photo, which may have been decoded at a smaller size. Returns uint8 of shape (height, width, 3)."""
        return self._place(image, Image.Resampling.BILINEAR, (PADDING,) * 3)

    def mask(self, classes: np.ndarray, void: int) -> np.ndarray:
        """Place a uint8 mask, and fill the rest of the frame with `void`."""
        return self._place(Image.fromarray(classes), Image.Resampling.NEAREST, void)

    def boxes(self, corners: np.ndarray) -> np.ndarray:
        """Move boxes of shape (boxes, 4) from the photo's pixels to the frame's. They may reach beyond it."""
        moved = corners * np.tile(np.divide(self.scaled, self.photo), 2) + np.tile(self.offset, 2)
        for axis, is_flipped in enumerate(self.flips):
            if is_flipped:
                moved[:, [axis, axis + 2]] = self.frame[axis] - moved[:, [axis + 2, axis]]
        return moved

    def _place(self, image: Image.Image, resampling: Image.Resampling, fill: int | tuple[int, ...]) -> np.ndarray:
        start = np.maximum(self.offset, 0)
        stop = np.minimum(np.add(self.offset, self.scaled), self.frame)
        source = [(corner - self.offset) * image.size / self.scaled for corner in (start, stop)]
        left, top, right, bottom = np.concatenate(source).tolist()
        width, height = (stop - start).tolist()
        framed = Image.new(image.mode, self.frame, fill)
        framed.paste(image.resize((width, height), resampling, (left, top, right, bottom)), tuple(start.tolist()))
        if self.flips[0]:
            framed = framed.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flips[1]:
            framed = framed.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return np.array(framed)
