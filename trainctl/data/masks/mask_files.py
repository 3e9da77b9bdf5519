"""Reading a mask's values exactly as they are stored. The decoder of photos would turn a palette into colours."""

from typing import Literal, NamedTuple

import numpy as np

from trainctl.data.image.decode import UnreadableImage, opened, upright_turn

Kind = Literal["grey", "palette", "colour"]

MAX_VALUES = 256
_GREY = 0x010101


class MaskScan(NamedTuple):
    """What one mask holds. It is made of plain values, so that it can be cached as JSON.

    Attributes:
        size: Its width and height.
        kind: Whether its values are grey levels, indices into a palette, or colours.
        values: The values that occur, or the `MAX_VALUES` commonest. A colour is one number, 0xRRGGBB.
        colours: The colour of each.
        counts: How many pixels have each.
        solid: How many of those have the same value to their right and below them.
        distinct: How many values occur.
    """

    size: list[int]
    kind: Kind
    values: list[int]
    colours: list[int]
    counts: list[int]
    solid: list[int]
    distinct: int


def read_mask(path: str, threshold: int | None = None) -> tuple[np.ndarray, Kind, list[int]]:
    """Return a mask's values, of shape (height, width), their kind, and its palette as red, green, blue, red, ...

    With a `threshold`, the values are 255 where the mask is at least that bright, and otherwise 0.
    """
    with opened(path) as image:
        image.load()
        turn = upright_turn(image)
        image = image if turn is None else image.transpose(turn)
        if threshold is not None:
            return np.where(np.asarray(image.convert("L")) >= threshold, 255, 0).astype(np.uint8), "grey", []
        if image.mode == "P":
            return np.asarray(image), "palette", image.getpalette() or []
        if image.mode == "1":
            return np.asarray(image.convert("L")), "grey", []
        if len(image.getbands()) > 1:
            return *_from_channels(np.asarray(image.convert("RGBA"))), []
        values = np.asarray(image)
    if values.dtype.kind == "f" and not (np.isfinite(values).all() and np.array_equal(values, values.round())):
        raise UnreadableImage(path, "a mask holds classes, but this one has fractions")
    return values if values.dtype == np.uint8 else values.astype(np.int32), "grey", []


def scan_mask(path: str, threshold: int | None = None) -> MaskScan:
    """Read a mask, and count its values."""
    pixels, kind, palette = read_mask(path, threshold)
    corner = pixels[:-1, :-1]
    solid = _counted(corner[(corner == pixels[1:, :-1]) & (corner == pixels[:-1, 1:])])
    counts = _counted(pixels)
    values = sorted(sorted(counts, key=counts.__getitem__, reverse=True)[:MAX_VALUES])
    if kind == "palette":
        colours = [int.from_bytes(bytes(palette[3 * value : 3 * value + 3]), "big") for value in values]
    else:
        colours = values if kind == "colour" else [value * _GREY for value in values]
    height, width = pixels.shape
    pixel_counts = [counts[value] for value in values]
    solid_counts = [solid.get(value, 0) for value in values]
    return MaskScan([width, height], kind, values, colours, pixel_counts, solid_counts, len(counts))


def is_grey(colour: int) -> bool:
    return colour == (colour & 0xFF) * _GREY


def _from_channels(rgba: np.ndarray) -> tuple[np.ndarray, Kind]:
    """Return the grey levels or the colours of an RGBA array. What is transparent is black."""
    red, green, blue, alpha = (rgba[..., channel].astype(np.int32) for channel in range(4))
    colours = red << 16 | green << 8 | blue
    if alpha.min() < 255:
        if not colours[alpha > 0].any() or colours.min() == colours.max():  # the shape is drawn in alpha alone
            return rgba[..., 3], "grey"
        colours[alpha == 0] = 0
    levels = colours & 0xFF
    return (levels.astype(np.uint8), "grey") if np.array_equal(colours, levels * _GREY) else (colours, "colour")


def _counted(pixels: np.ndarray) -> dict[int, int]:
    if pixels.dtype == np.uint8:
        counts = np.bincount(pixels.ravel())
        return {value: int(counts[value]) for value in np.flatnonzero(counts).tolist()}
    values, counts = np.unique(pixels, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
