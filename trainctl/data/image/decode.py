"""From an image file to pixels. Training, prediction and serving all come through here."""

import io
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Literal

import numpy as np
from PIL import Image, UnidentifiedImageError

from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

ImageSource = str | os.PathLike[str] | bytes | Image.Image
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
CropMode = Literal["center", "squash", "border"]
"""As in timm: the image is scaled to cover the frame, stretched to it, or scaled to fit within it."""
PixelRanges = dict[str, list[float]]
"""The values of black and of white, for "integer" images of more than 8 bits and for "float" images."""

HEIC_SUFFIXES = (".heic", ".heif")
MAX_PIXELS = 150_000_000

# Pillow opens more, but some of that, such as EPS, it does by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_FULL_RANGES: PixelRanges = {"integer": [0, 65535], "float": [0, 1]}
_EIGHT_BIT_DATA: PixelRanges = {}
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
    crop_mode: CropMode = "center",
    border: Sequence[int] | None = None,
    ranges: PixelRanges | None = _EIGHT_BIT_DATA,
) -> np.ndarray:
    """uint8 of shape (height, width, channels): scaled to cover `size / crop_ratio`, and cropped to its middle.

    For a square these are the pixels of torchvision's `Resize` and `CenterCrop`, but only the middle is computed.
    What the scaled image leaves empty has the colour `border`, or is black. For `ranges`, see `open_image`.
    """
    cover_height, cover_width = (int(side / crop_ratio) for side in size)
    image = open_image(source, channels, max(cover_height, cover_width), ranges)
    if crop_mode == "border":
        scale = min(cover_height / image.height, cover_width / image.width)
        cover_height, cover_width = (max(1, round(side * scale)) for side in (image.height, image.width))
    elif crop_mode == "center" and image.width * cover_height > image.height * cover_width:
        cover_width = int(cover_height * image.width / image.height)
    elif crop_mode == "center":
        cover_height = int(cover_width * image.height / image.width)
    if cover_height < size[0] or cover_width < size[1]:
        return _padded(image, (cover_height, cover_width), size, interpolation, border)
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


def open_image(
    source: ImageSource, channels: int = 3, at_least: int | None = None, ranges: PixelRanges | None = _EIGHT_BIT_DATA
) -> Image.Image:
    """Upright, opaque and 8 bits deep. A JPEG is decoded at the smallest scale that keeps its sides `at_least`.

    A deeper image is scaled by the data set's `ranges`, or by the full range of its type if they have none for it.
    `ranges` is None for a checkpoint in format 1, which recorded none. The image's own values must then show its depth.
    """
    with _opened(source) as image:
        if at_least and image is not source:
            image.draft(None, (at_least, at_least))
        return _plain(image, channels, ranges)


def deep_extremes(source: ImageSource) -> tuple[str, float, float] | None:
    """The kind, least value and largest value of an image of more than 8 bits. Of others it reads the header."""
    with _opened(source) as image:
        if (kind := _deep_kind(image)) is None:
            return None
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        return kind, float(values.min()), float(values.max())


def format_1_white(kind: str, largest: float) -> float:
    """The value that format 1 took for white."""
    scales = (1, 255, 4095, 65535) if kind == "float" else (255, 4095, 65535)
    return next((scale for scale in scales if largest <= scale), largest)


@cache
def require_heic() -> None:
    """Teach Pillow to read iPhones' photos, or say what to install."""
    try:
        require("pillow_heif", "heic").register_heif_opener()
    except InputError as error:
        raise InputError(f"There are HEIC photos to read. {error}") from None


def _padded(
    image: Image.Image,
    scaled_size: tuple[int, int],
    size: tuple[int, int],
    interpolation: Interpolation,
    border: Sequence[int] | None,
) -> np.ndarray:
    def offset(scaled: int, wanted: int) -> int:
        return (wanted - scaled) // 2 if scaled < wanted else -round((scaled - wanted) / 2)

    frame = Image.new(image.mode, size[::-1], tuple(border) if border else 0)
    scaled = image.resize(scaled_size[::-1], Image.Resampling[interpolation.upper()])
    frame.paste(scaled, (offset(scaled.width, size[1]), offset(scaled.height, size[0])))
    return np.array(frame).reshape(*size, -1)


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Pillow's errors, also those of reading the pixels later, become `UnreadableImage`."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "given"
    too_big = UnreadableImage(name, f"it has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_big
            yield image
    except Image.DecompressionBombError:
        raise too_big from None
    except UnidentifiedImageError:
        raise UnreadableImage(name, f"it is damaged, or is none of {', '.join(_FORMATS)}") from None
    except _FAULTS as error:
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    except UnidentifiedImageError:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:  # noqa: PTH123
            if file.read(12)[4:] not in _HEIC_BRANDS:
                raise
    require_heic()
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=["HEIF"])


def _deep_kind(image: Image.Image) -> str | None:
    return "float" if image.mode == "F" else "integer" if image.mode.startswith("I") else None


def _plain(image: Image.Image, channels: int, ranges: PixelRanges | None) -> Image.Image:
    image.load()
    turn = None
    with suppress(*_FAULTS):  # damaged metadata does not spoil the pixels
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    if kind := _deep_kind(image):
        image = _eight_bits(image, kind, ranges)
    elif image.mode in ("CMYK", "LAB"):
        image = _through_profile(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image, kind: str, ranges: PixelRanges | None) -> Image.Image:
    """Pillow would clip at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if ranges is None:
        black, white = 0.0, format_1_white(kind, float(values.max()))
    else:
        black, white = ranges.get(kind, _FULL_RANGES[kind])
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    return Image.fromarray(((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    """Inks mean what the embedded colour profile says. Without one, Pillow's plain formula has to do."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image.convert("RGB")
