"""Drawing masks and boxes on a photo."""

import colorsys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trainctl.core.outputs import OutputSpec
from trainctl.data.image.grid import LARGE_SIDE
from trainctl.utils.text import printable

Colour = tuple[int, int, int]

_OPACITY = 0.55
_LEAST_NAMED_SHARE = 0.01  # of the image, for a class of a mask to get its name written on it
_PROBE_SIDE = 64
_MOST_CHARACTERS = 24
_GOLDEN_RATIO = 0.618034


def voc_colour(index: int) -> Colour:
    """Return the colour of a class in Pascal VOC's palette, which deals an index's bits out to the channels."""
    red, green, blue = (sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3))
    return red, green, blue


def palette_mask(classes: np.ndarray, colours: Sequence[Sequence[int]] = ()) -> Image.Image:
    """Return a palette image of uint8 class indices. Indices beyond `colours` get Pascal VOC's."""
    mask = Image.fromarray(classes)
    rest = map(voc_colour, range(len(colours), 256))
    mask.putpalette([value for colour in (*colours, *rest) for value in colour])
    return mask


def legible(image: Image.Image) -> Image.Image:
    """Enlarge an image that is too small to write on."""
    scale = LARGE_SIDE / max(image.size)
    return image if scale <= 1 else image.resize((round(image.width * scale), round(image.height * scale)))


def draw_prediction(
    image: Image.Image, row: Mapping[str, Any], outputs: OutputSpec, size: tuple[int, int] | None = None
) -> Image.Image:
    """Draw a row of a task whose outputs are drawn. `size` is the photo's own, if `image` is a scaled copy."""
    if outputs.kind == "mask":
        return draw_mask(image, row["mask"], outputs.names or [])
    return draw_boxes(image, row["prediction"], outputs.names or [], size or image.size)


def summary(row: Mapping[str, Any], outputs: OutputSpec) -> str:
    """Say in a line what a drawn row has found: each class with its share of the pixels, or its number of boxes."""
    if outputs.kind == "boxes":
        found = [
            f"{count} {label}" for label, count in Counter(box["label"] for box in row["prediction"]).most_common()
        ]
    else:
        shares = class_shares(row["mask"], outputs.names or [])
        found = [f"{name} {share:.0%}" for name, share in shares.items() if share >= _LEAST_NAMED_SHARE]
    return ", ".join(found) or "nothing"


def class_shares(mask: Image.Image, names: Sequence[str]) -> dict[str, float]:
    """Return the share of a mask's pixels that each of its classes has, the largest first."""
    counts = Counter(dict(zip(names, mask.histogram(), strict=False)))
    return {name: count / (mask.width * mask.height) for name, count in counts.most_common() if count}


def draw_mask(image: Image.Image, mask: Image.Image, names: Sequence[str]) -> Image.Image:
    """Return the image tinted with the colours of a palette mask of any size, and with its larger classes named."""
    picture = Image.blend(image, mask.resize(image.size, Image.Resampling.NEAREST).convert("RGB"), _OPACITY)
    classes = np.array(mask.resize((_PROBE_SIDE, _PROBE_SIDE), Image.Resampling.NEAREST))
    pen = ImageDraw.Draw(picture)
    font = _font(picture)
    for index in np.unique(classes[classes < len(names)]).tolist():
        points = np.argwhere(classes == index)[:, ::-1] + 0.5
        if len(points) >= _LEAST_NAMED_SHARE * classes.size:
            nearest = np.square(points - np.median(points, axis=0)).sum(1).argmin()  # the middle may be another class's
            x, y = (points[nearest] / _PROBE_SIDE * picture.size).tolist()
            name = _shortened(names[index])
            half = pen.textlength(name, font) / 2
            x = max(half, min(x, picture.width - half))
            pen.text((x, y), name, "white", font, "mm", stroke_width=1, stroke_fill="black")
    return picture


def draw_boxes(
    image: Image.Image, objects: Sequence[Mapping[str, Any]], names: Sequence[str], size: tuple[int, int]
) -> Image.Image:
    """Return a copy of the image with boxes on it.

    Args:
        image: The photo, at any scale.
        objects: Each has a `label` and a `box`, and may have a `confidence`. The first is drawn on top.
        names: The classes, whose order gives the colours.
        size: The width and height of the photo that the boxes refer to.
    """
    picture = image.copy()
    pen = ImageDraw.Draw(picture)
    font = _font(picture)
    scale = np.tile(np.divide(picture.size, size), 2)
    indices = {name: index for index, name in enumerate(names)}
    for found in reversed(objects):
        hue = indices.get(found["label"], 0) * _GOLDEN_RATIO % 1
        colour = tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.9, 0.75))
        left, top, right, bottom = (scale * found["box"]).tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=max(1, round(max(picture.size) / 320)))
        text = _shortened(found["label"]) + (f" {found['confidence']:.2f}" if "confidence" in found else "")
        _, _, text_width, text_height = pen.textbbox((1, 0), text, font)
        x = max(0, min(left, picture.width - text_width))
        y = max(0, top - text_height)
        pen.rectangle((x, y, x + text_width, y + text_height), colour)
        pen.text((x + 1, y - 1), text, "white", font)
    return picture


def _font(picture: Image.Image) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(max(10, max(picture.size) // 50))


def _shortened(name: str) -> str:
    return printable(name)[:_MOST_CHARACTERS]
