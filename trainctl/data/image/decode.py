"""Image decoding, shared by training, prediction and serving."""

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

# Pillow supports more formats, but opens some of them, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_FULL_RANGES: PixelRanges = {"integer": [0, 65535], "float": [0, 1]}
_EIGHT_BIT_DATA: PixelRanges = {}
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError, struct.error)
_EXIF_ORIENTATION = 0x0112
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_TRANSPOSE_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)]

# Pillow's pixel limit is lower than ours, and odd EXIF data is harmless. A filter per call would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class UnreadableImage(InputError):
    """An error for an image that is missing, damaged, too large or in an unsupported format."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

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
    """Decode an image, scale it and crop its center.

    For a square these are the pixels of torchvision's `Resize` and `CenterCrop`, but only the center is computed.

    Args:
        source: A path, a file's bytes or a PIL image.
        channels: 1 for grayscale, or 3 for RGB.
        size: The (height, width) of the result.
        crop_ratio: The image is scaled to a frame of `size / crop_ratio` before it is cropped.
        interpolation: The resampling filter.
        crop_mode: How the image is fitted to that frame.
        border: The colour of any area that the scaled image leaves empty. By default it is black.
        ranges: As for `open_image`.

    Returns:
        A uint8 array of shape (height, width, channels).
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
    top = round((cover_height - size[0]) / 2)
    left = round((cover_width - size[1]) / 2)
    # Map the crop from the scaled image back to the original.
    x_scale = image.width / cover_width
    y_scale = image.height / cover_height
    right = min(image.width, (left + size[1]) * x_scale)
    bottom = min(image.height, (top + size[0]) * y_scale)
    return cut(image, (left * x_scale, top * y_scale, right, bottom), size, interpolation)


def cut(
    image: Image.Image, box: tuple[float, float, float, float], size: tuple[int, int], interpolation: Interpolation
) -> np.ndarray:
    """Crop `image` to `box` (left, top, right, bottom), and resize it to an array of shape (*size, channels)."""
    scaled = image.resize((size[1], size[0]), Image.Resampling[interpolation.upper()], box)
    return np.array(scaled).reshape(*size, -1)


def open_image(
    source: ImageSource, channels: int = 3, at_least: int | None = None, ranges: PixelRanges | None = _EIGHT_BIT_DATA
) -> Image.Image:
    """Open an image as an upright, opaque, 8-bit PIL image.

    Args:
        source: A path, a file's bytes or a PIL image.
        channels: 1 for grayscale, or 3 for RGB.
        at_least: A JPEG is decoded at the smallest scale that keeps its sides at least this long.
        ranges: The data set's values of black and white for images of more than 8 bits. A kind of image without an
            entry uses the full range of its type. With None, for a checkpoint in format 1, which recorded no ranges,
            the depth is inferred from the image's own values.
    """
    with opened(source) as image:
        if at_least and image is not source:
            image.draft(None, (at_least, at_least))
        return _convert(image, channels, ranges)


def upright_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and height of an image as `open_image` gives it in full. Most formats need only the header."""
    with opened(source) as image:
        if image.format == "TIFF":  # Pillow turns it as it loads, and its releases differ in the size before that
            image.load()
        is_on_its_side = upright_turn(image) in _QUARTER_TURNS
        return (image.height, image.width) if is_on_its_side else image.size


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Return what the EXIF orientation asks for. Damaged metadata does not spoil the pixels, and asks for nothing."""
    with suppress(*_DECODE_ERRORS):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    return None


def deep_extremes(source: ImageSource) -> tuple[str, float, float] | None:
    """Return the kind, minimum and maximum of an image of more than 8 bits.

    For any other image, read only the header and return None.
    """
    with opened(source) as image:
        kind = _deep_kind(image)
        if kind is None:
            return None
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        return kind, float(values.min()), float(values.max())


def format_1_white(kind: str, largest: float) -> float:
    """Return the value that format 1 took for white in an image whose maximum is `largest`."""
    scales = (1, 255, 4095, 65535) if kind == "float" else (255, 4095, 65535)
    return next((scale for scale in scales if largest <= scale), largest)


@cache
def require_heic() -> None:
    """Register the HEIC decoder for iPhone photos with Pillow, or raise an error that says what to install."""
    try:
        require("pillow_heif", "data").register_heif_opener()
    except InputError as error:
        raise InputError(f"There are HEIC photos to read. {error}") from None


def _padded(
    image: Image.Image,
    scaled_size: tuple[int, int],
    size: tuple[int, int],
    interpolation: Interpolation,
    border: Sequence[int] | None,
) -> np.ndarray:
    """Resize `image` to `scaled_size` and center it in a frame of `size`, padding or cropping each side."""

    def offset(scaled: int, wanted: int) -> int:
        return (wanted - scaled) // 2 if scaled < wanted else -round((scaled - wanted) / 2)

    frame = Image.new(image.mode, size[::-1], tuple(border) if border else 0)
    scaled = image.resize(scaled_size[::-1], Image.Resampling[interpolation.upper()])
    frame.paste(scaled, (offset(scaled.width, size[1]), offset(scaled.height, size[0])))
    return np.array(frame).reshape(*size, -1)


def _name_of(source: ImageSource) -> str:
    """Return what to call an image in an error message."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "filename", "") or "given"


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, including those from reading the pixels later, become `UnreadableImage`."""
    name = _name_of(source)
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
    except _DECODE_ERRORS as error:
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    """Open a file in one of the allowed formats. The HEIC decoder is loaded only if the file needs it."""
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
    """Return "float" or "integer" for an image of more than 8 bits, and None for any other."""
    if image.mode == "F":
        return "float"
    return "integer" if image.mode.startswith("I") else None


def _convert(image: Image.Image, channels: int, ranges: PixelRanges | None) -> Image.Image:
    """Convert to 8-bit grayscale or RGB, with transparent areas white, and apply the EXIF orientation."""
    image.load()
    transpose = upright_turn(image)
    if kind := _deep_kind(image):
        image = _to_eight_bits(image, kind, ranges)
    elif image.mode in ("CMYK", "LAB"):
        image = _to_srgb(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return image if transpose is None else image.transpose(transpose)


def _to_eight_bits(image: Image.Image, kind: str, ranges: PixelRanges | None) -> Image.Image:
    """Rescale a deeper image to 8 bits. Pillow's own conversion would clip at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if ranges is None:
        black = 0.0
        white = format_1_white(kind, float(values.max()))
    else:
        black, white = ranges.get(kind, _FULL_RANGES[kind])
    transparent = image.info.get("transparency")
    if isinstance(transparent, int):
        values[values == transparent] = white
    scaled = (values.clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(np.uint8))


def _to_srgb(image: Image.Image) -> Image.Image:
    """Convert a CMYK or LAB image to RGB by its embedded colour profile, or else by Pillow's plain formula."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
