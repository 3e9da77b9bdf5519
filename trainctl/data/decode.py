"""From an image file to pixels."""

import numpy as np
from PIL import Image, ImageOps

from trainctl.core.errors import InputError


def decode(path: str, channels: int, size: tuple[int, int]) -> np.ndarray:
    """uint8 of shape (height, width, channels), scaled to cover `size` and cropped to its middle."""
    try:
        with Image.open(path) as opened:
            image = opened.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None
    if image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, channels)
