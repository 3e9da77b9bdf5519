"""From an image file to pixels. Training, prediction and serving all come through here."""

import io
import os
import struct
import warnings
from contextlib import suppress
from typing import Literal

import numpy as np
from PIL import Image, UnidentifiedImageError

from trainctl.core.errors import InputError

ImageSource = str | os.PathLike[str] | bytes | Image.Image
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

MAX_PIXELS = 150_000_000

# Pillow opens more, but some of that, such as EPS, it does by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_FAULTS = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError, struct.error)
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's pixel limit is lower than ours, and odd EXIF data is no fault. A filter per call would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class UnreadableImage(InputError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.name}: {self.reason}."


def decode(
    source: ImageSource,
    channels: int,
    size: tuple[int, int],
    crop_ratio: float = 1.0,
    interpolation: Interpolation = "bilinear",
) -> np.ndarray:
    """uint8 of shape (height, width, channels): scaled to cover `size / crop_ratio`, and cropped to its middle.

    For a square these are the pixels of torchvision's `Resize` and `CenterCrop`, but only the middle is computed.
    """
    cover_height, cover_width = (int(side / crop_ratio) for side in size)
    image = open_image(source, channels, max(cover_height, cover_width))
    if image.width * cover_height > image.height * cover_width:
        cover_width = int(cover_height * image.width / image.height)
    else:
        cover_height = int(cover_width * image.height / image.width)
    top, left = round((cover_height - size[0]) / 2), round((cover_width - size[1]) / 2)
    across, down = image.width / cover_width, image.height / cover_height
    right, bottom = min(image.width, (left + size[1]) * across), min(image.height, (top + size[0]) * down)
    return cut(image, (left * across, top * down, right, bottom), size, interpolation)


def cut(
    image: Image.Image, box: tuple[float, float, float, float], size: tuple[int, int], interpolation: Interpolation
) -> np.ndarray:
    """The part (left, top, right, bottom) of `image`, scaled to `size`."""
    scaled = image.resize((size[1], size[0]), Image.Resampling[interpolation.upper()], box)
    return np.array(scaled).reshape(*size, -1)


def open_image(source: ImageSource, channels: int = 3, at_least: int | None = None) -> Image.Image:
    """Upright, opaque and 8 bits deep. A JPEG is decoded at the smallest scale that keeps its sides `at_least`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "given"
    too_big = UnreadableImage(name, f"it has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        if isinstance(source, Image.Image):
            if source.width * source.height > MAX_PIXELS:
                raise too_big
            return _plain(source, channels)
        with _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_big
            if at_least:
                image.draft(None, (at_least, at_least))
            return _plain(image, channels)
    except Image.DecompressionBombError:
        raise too_big from None
    except UnidentifiedImageError:
        raise UnreadableImage(name, f"it is damaged, or is none of {', '.join(_FORMATS)}") from None
    except _FAULTS as error:
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)


def _plain(image: Image.Image, channels: int) -> Image.Image:
    image.load()
    turn = None
    with suppress(*_FAULTS):  # damaged metadata does not spoil the pixels
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    elif image.mode in ("CMYK", "LAB"):
        image = _through_profile(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. Sensors store 8 or 12 bits in 16, which on the full scale would be all but black."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = float(values.max())
    scales = (1, 255, 4095, 65535) if image.mode == "F" else (255, 4095, 65535)
    white = next((scale for scale in scales if top <= scale), top)
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    """Inks mean what the embedded colour profile says. Without one, Pillow's plain formula has to do."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image.convert("RGB")
