"""The random box of CutMix and CutOut."""

import numpy as np


def draw_span(rng: np.random.Generator, size: int, side: int, uniform: bool) -> slice:
    """One dimension of a box: it reaches half of `side` each way from a random pixel, and is clipped to `size`.

    With `uniform` the centre may lie outside, so that a pixel at the edge is covered as often as any other.
    """
    reach = side // 2
    margin = reach if uniform else 0
    centre = int(rng.integers(-margin, size + margin))
    return slice(max(0, centre - reach), min(size, centre + reach))
