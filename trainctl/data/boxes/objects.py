"""An image's objects as an annotation file gives them, in one form for every format."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

from trainctl.utils.errors import InputError


class Role(IntEnum):
    """What a box is for. Only plain ones are trained on, and only they can be missed."""

    PLAIN = 0
    CROWD = 1
    """COCO's region of many objects. Any number of detections within it count neither way."""
    DIFFICULT = 2
    """Pascal VOC's object that is hard to see. One detection of it counts neither way."""


class Box(NamedTuple):
    """One object, with corners (left, top, right, bottom) that count from 0 at the image's edge."""

    label: str
    corners: tuple[float, float, float, float]
    role: Role = Role.PLAIN


class Objects(NamedTuple):
    """The annotation of one image.

    Attributes:
        source: The file that has it, for messages.
        boxes: The objects.
        size: The image's width and height as the file states them, if it does.
        is_relative: Whether the corners are fractions of the image's size, and not pixels.
        image_id: The image's id in a COCO file.
    """

    source: str
    boxes: list[Box]
    size: tuple[int, int] | None = None
    is_relative: bool = False
    image_id: int | str | None = None


def number(value: Any, place: str) -> float:
    """Return a finite number from a file, or raise an `InputError` that starts with `place`."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise InputError(f"{place}: {str(value)[:40]!r} is not a number.")
    return result


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return an image's size from a file, or None if it is absent or 0, as some tools write it."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None
