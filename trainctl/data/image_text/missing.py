"""Which samples lack their text or their image."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainctl.core.draws import address
from trainctl.core.schema import Fraction

COMPLETE, NO_TEXT, NO_IMAGE = 0, 1, 2

Kind = Literal["both", "text", "image"]


@dataclass(frozen=True)
class SplitMissing:
    """None follows the setting for all splits."""

    ratio: Fraction | None = None
    type: Kind | None = None


@dataclass(frozen=True)
class Missing:
    ratio: Fraction = 0.0
    type: Kind = "both"
    image_share: Fraction = 0.5
    """With `both`, the share of the drawn samples that lose their image; the others lose their text."""
    simulate: bool = False
    """At each read, a complete training sample is whole, without its text or without its image, by equal chance."""
    train: SplitMissing | None = None
    val: SplitMissing | None = None
    test: SplitMissing | None = None

    def draw(self, split: str, seed: int, given: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Each sample's code. Those `given` as lacking something keep theirs, and count towards the ratio.

        Samples with the same number in `records` share a draw. A higher ratio adds to the records of a lower one.
        """
        own = (self.train if split == "train" else self.val if split.startswith("val") else self.test) or SplitMissing()
        ratio = self.ratio if own.ratio is None else own.ratio
        share = {"both": self.image_share, "text": 0.0, "image": 1.0}[own.type or self.type]
        distinct, record = np.unique(records, return_inverse=True)
        lacking = np.zeros(len(distinct), dtype=bool)
        lacking[record[given != COMPLETE]] = True
        order, second = np.random.default_rng(address(seed, "missing", split)).random((2, len(distinct)))
        complete = np.flatnonzero(~lacking)
        chosen = complete[np.argsort(order[complete])][: max(0, _floor(len(distinct), ratio) - int(lacking.sum()))]
        codes = np.full(len(distinct), COMPLETE, dtype=np.int8)
        codes[chosen] = NO_TEXT
        codes[chosen[np.argsort(second[chosen])][: _floor(len(chosen), share)]] = NO_IMAGE
        return np.where(given != COMPLETE, given, codes[record]).astype(np.int8)


def counts_line(split: str, codes: np.ndarray, given: np.ndarray) -> str:
    complete, no_text, no_image = np.bincount(codes, minlength=3).tolist()
    share, real = (no_text + no_image) / max(1, len(codes)), np.count_nonzero(given)
    line = f"{split}: {complete:,} complete, {no_text:,} without text, {no_image:,} without image ({share:.1%} missing"
    return line + (f"; {real:,} of them so in the files)" if real else ")")


def _floor(count: int, share: float) -> int:
    return math.floor(count * share + 1e-9)  # 90 * 0.7 is 62.99999999999999
