"""The range of values by which all of a data set's 16-bit and floating-point images are scaled to 8 bits."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from trainctl.data.image.decode import PixelRanges, UnreadableImage, deep_extremes, format_1_white
from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.labelled.samples import Samples
from trainctl.runtime.device import cores
from trainctl.utils.messages import log

_PROBES = 512
_COVERED = 0.99  # of the images. The rest may be clipped, so that a few saturated ones do not darken all


def find_pixel_ranges(train: Samples, as_format_1: bool = False) -> PixelRanges:
    """Find the values that stand for black and for white, for each kind of deep image in the training data.

    Args:
        train: The samples. If a few hundred of them are all 8-bit, the others are not looked at.
        as_format_1: Round up to the depths that format 1 knew, so that a run whose images all had one keeps its pixels.
    """
    ranges: PixelRanges = {}
    for kind, extremes in _extremes(train).items():
        lows, highs = np.array(extremes).T
        low = min(0.0, float(np.quantile(lows, 1 - _COVERED, method="lower")))
        high = float(np.quantile(highs, _COVERED, method="higher"))
        if as_format_1:
            ranges[kind] = [0.0, format_1_white(kind, high)]
        else:
            ranges[kind] = [low, _white(kind, low, high)]
        log.info(f"The {kind} images of {train.source} are read from {ranges[kind][0]:g} to {ranges[kind][1]:g}.")
    return ranges


def _white(kind: str, low: float, high: float) -> float:
    """Return the maximum of the smallest bit depth that holds the values, or `high` if they fit no usual depth."""
    if low < 0 or (kind == "float" and 0 < high < 0.25):
        return max(high, low + 1e-12)
    if kind == "float" and high <= 1:
        return 1.0
    if kind == "float" and high < 64:
        return high
    return float(2 ** max(8, math.ceil(math.log2(high + 1))) - 1)


def _extremes(train: Samples) -> dict[str, list[list[float]]]:
    """Return the minimum and maximum of each image of more than 8 bits, by kind.

    This reads every such image, so the result is cached.
    """
    files = train.files
    assert files is not None

    def read(index: int) -> tuple[str, float, float] | None:
        with suppress(UnreadableImage):
            return deep_extremes(files[index])
        return None

    named = enumerate(train.names)
    candidates = [index for index, name in named if name and not name.lower().endswith((".jpg", ".jpeg"))]
    if not any(map(read, candidates[:: len(candidates) // _PROBES + 1])):
        return {}
    entry = cache_folder("hashes") / f"{split_fingerprint('all', train.input_hashes)}-extremes.json"
    with suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    extremes: dict[str, list[list[float]]] = {}
    with ThreadPoolExecutor(min(8, cores())) as pool:
        for kind, low, high in filter(None, pool.map(read, candidates)):
            extremes.setdefault(kind, []).append([low, high])
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps(extremes))
    return extremes
