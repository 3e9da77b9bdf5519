"""Which samples lack their text or their image."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainctl.core.draws import address
from trainctl.core.schema import Fraction

# A sample's code, which says what it lacks.
COMPLETE = 0
NO_TEXT = 1
NO_IMAGE = 2

Kind = Literal["both", "text", "image"]


@dataclass(frozen=True)
class SplitMissing:
    """One split's overrides of `Missing`.

    Args:
        ratio: The split's own `ratio`. None follows the setting for all splits.
        type: The split's own `type`. None follows the setting for all splits.
    """

    ratio: Fraction | None = None
    type: Kind | None = None


@dataclass(frozen=True)
class Missing:
    """The config keys that remove the text or the image from some samples.

    Args:
        ratio: The fraction of each split that lacks a modality, rounded down.
        type: The modality that those samples lack. With `both`, some lack the one and some the other.
        image_share: With `both`, the fraction of the chosen samples that lose their image. The rest lose their text.
        simulate: At each read, a complete training sample loses nothing, its text or its image, by equal chance.
        train: Overrides for the training split.
        val: Overrides for the validation splits.
        test: Overrides for the test splits.
    """

    ratio: Fraction = 0.0
    type: Kind = "both"
    image_share: Fraction = 0.5
    simulate: bool = False
    train: SplitMissing | None = None
    val: SplitMissing | None = None
    test: SplitMissing | None = None

    def draw(self, split: str, seed: int, source_codes: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Choose what each sample of a split lacks. A higher ratio adds to the records of a lower one.

        Args:
            split: The split's name.
            seed: The run's seed.
            source_codes: Each sample's code in the files, of shape (samples,). A sample that lacks something there
                keeps its code, and counts towards the ratio.
            records: A number for each sample, of shape (samples,). Samples with the same one are chosen together.

        Returns:
            Each sample's code, as int8 of shape (samples,).
        """
        overrides = self._overrides(split) or SplitMissing()
        ratio = self.ratio if overrides.ratio is None else overrides.ratio
        image_fraction = {"both": self.image_share, "text": 0.0, "image": 1.0}[overrides.type or self.type]
        distinct, record_of_sample = np.unique(records, return_inverse=True)
        record_count = len(distinct)
        is_incomplete = np.zeros(record_count, dtype=bool)
        is_incomplete[record_of_sample[source_codes != COMPLETE]] = True

        rng = np.random.default_rng(address(seed, "missing", split))
        choice_keys, modality_keys = rng.random((2, record_count))
        complete = np.flatnonzero(~is_incomplete)
        chosen_count = max(0, _floor(record_count, ratio) - int(is_incomplete.sum()))
        chosen = complete[np.argsort(choice_keys[complete])][:chosen_count]
        without_image = chosen[np.argsort(modality_keys[chosen])][: _floor(len(chosen), image_fraction)]

        codes = np.full(record_count, COMPLETE, dtype=np.int8)
        codes[chosen] = NO_TEXT
        codes[without_image] = NO_IMAGE
        return np.where(source_codes != COMPLETE, source_codes, codes[record_of_sample]).astype(np.int8)

    def _overrides(self, split: str) -> SplitMissing | None:
        if split == "train":
            return self.train
        return self.val if split.startswith("val") else self.test


def counts_line(split: str, codes: np.ndarray, source_codes: np.ndarray) -> str:
    """Return a log line that counts a split's complete samples, and those without a text or an image."""
    complete, no_text, no_image = np.bincount(codes, minlength=3).tolist()
    fraction = (no_text + no_image) / max(1, len(codes))
    summary = f"{fraction:.1%} missing"
    if in_files := np.count_nonzero(source_codes):
        summary += f"; {in_files:,} of them so in the files"
    return f"{split}: {complete:,} complete, {no_text:,} without text, {no_image:,} without image ({summary})"


def _floor(count: int, fraction: float) -> int:
    """Return `count * fraction` rounded down, allowing for floating-point error: 90 * 0.7 is 62.99999999999999."""
    return math.floor(count * fraction + 1e-9)
