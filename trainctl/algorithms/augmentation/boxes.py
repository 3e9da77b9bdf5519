"""The random box of CutMix and CutOut."""

import numpy as np


def draw_span(rng: np.random.Generator, size: int, side: int, uniform: bool) -> slice:
    """Sample one dimension of a box: half of `side` each way from a random pixel, clipped to `size`.

    With `uniform` the centre may lie outside, so that a pixel at the edge is covered as often as any other.
    """
    radius = side // 2
    margin = radius if uniform else 0
    centre = int(rng.integers(-margin, size + margin))
    return slice(max(0, centre - radius), min(size, centre + radius))
