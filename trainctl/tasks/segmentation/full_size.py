"""From logits in the frame to classes at a photo's own size, for a whole photo or tile by tile."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from trainctl.data.framed.frame import Size, fitted

_MOST_VALUES = 1 << 26  # of the logits at full size that are in memory at once
_MARGIN = 1 / 8  # of a tile's side. A model sees too little around the pixels there, so the next tile decides them
_TILES_PER_PASS = 8


def classes_at_full_size(logits: torch.Tensor, photo: Size) -> torch.Tensor:
    """Resize one photo's logits of shape (classes, height, width) bilinearly, and return uint8 class indices."""
    width, height = fitted(photo, (logits.shape[2], logits.shape[1]))
    content = logits[None, :, :height, :width].float()
    step = max(1, _MOST_VALUES // (photo[0] * photo[1]))

    def best_of(start: int) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = F.interpolate(content[:, start : start + step], photo[::-1], mode="bilinear")[0].max(0)
        return values, indices.to(torch.uint8) + start

    best, classes = best_of(0)
    for start in range(step, len(logits), step):
        values, indices = best_of(start)
        classes = torch.where(values > best, indices, classes)
        best = torch.maximum(values, best)
    return classes


class _Span(NamedTuple):
    """Along one side of a photo: the pixels that a tile covers, and those that it decides."""

    covered: slice
    decided: slice

    @property
    def within(self) -> slice:
        return slice(self.decided.start - self.covered.start, self.decided.stop - self.covered.start)


def classes_by_tiles(
    photo: Image.Image, tile: Size, classify: Callable[[list[Image.Image]], list[np.ndarray]]
) -> np.ndarray:
    """Return a photo's class indices, given a function that finds those of a few overlapping tiles."""
    classes = np.empty((photo.height, photo.width), np.uint8)
    places = [(rows, columns) for rows in _spans(photo.height, tile[1]) for columns in _spans(photo.width, tile[0])]
    for start in range(0, len(places), _TILES_PER_PASS):
        some = places[start : start + _TILES_PER_PASS]
        tiles = [photo.crop((x.covered.start, y.covered.start, x.covered.stop, y.covered.stop)) for y, x in some]
        for (rows, columns), found in zip(some, classify(tiles), strict=True):
            classes[rows.decided, columns.decided] = found[rows.within, columns.within]
    return classes


def _spans(length: int, tile: int) -> list[_Span]:
    """Spread tiles evenly along a side. Two neighbours part in the middle of their overlap."""
    if length <= tile:
        return [_Span(slice(0, length), slice(0, length))]
    count = 1 + math.ceil((length - tile) / (tile - 2 * int(tile * _MARGIN)))
    starts = [index * (length - tile) // (count - 1) for index in range(count)]
    edges = [0, *((starts[index] + tile + starts[index + 1]) // 2 for index in range(count - 1)), length]
    return [
        _Span(slice(start, start + tile), slice(edges[index], edges[index + 1])) for index, start in enumerate(starts)
    ]
