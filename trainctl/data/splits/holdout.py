"""Selection of the hold-out and the folds by the samples' contents.

Samples with the same key form a unit, which is never divided. The key is the hash of a sample's input, or of its
group's name. Within each stratum the units are sorted by a hash of their key and of `split_seed`, and the first are
held out. So the order of the samples does not matter, and new samples displace only those at the boundary.
"""

import numpy as np

from trainctl.core.draws import address
from trainctl.data.io.hashing import mix

_MIN_PURITY = 0.75  # a unit whose commonest class makes up less of it goes to a stratum of mixed units


def hold_out_by_class(keys: np.ndarray, strata: np.ndarray, fraction: float, split_seed: int) -> np.ndarray:
    """Hold out about `fraction` of each stratum: at least one unit of it, but never all.

    Args:
        keys: Each sample's uint64 key, of shape (samples,).
        strata: Each sample's stratum, such as its class index, of shape (samples,).
        fraction: The fraction of the samples to hold out.
        split_seed: The seed that orders the units.

    Returns:
        A boolean mask of the held-out samples, of shape (samples,).
    """
    units = _Units(keys, strata, split_seed)
    held = np.zeros(len(units.sizes), dtype=bool)
    for members in units.by_stratum():
        held[_take_fraction(members, units.sizes, fraction)] = True
    return held[units.of_sample]


def hold_out(keys: np.ndarray, strata: np.ndarray, fraction: float, split_seed: int) -> np.ndarray:
    """Hold out about `fraction` of all samples, with the strata in proportion as far as possible.

    The arguments and the result are those of `hold_out_by_class`.
    """
    units = _Units(keys, strata, split_seed)
    held = np.zeros(len(units.sizes), dtype=bool)
    held[_take_fraction(units.interleaved(), units.sizes, fraction)] = True
    return held[units.of_sample]


def assign_folds(keys: np.ndarray, strata: np.ndarray, count: int, split_seed: int) -> np.ndarray:
    """Return each sample's fold, from 0 to `count - 1`. There must be at least `count` units, and no fold is empty."""
    units = _Units(keys, strata, split_seed)
    order = units.interleaved()
    middles = np.cumsum(units.sizes[order]) - units.sizes[order] / 2
    folds = np.empty(len(order), dtype=np.int64)
    start = 0
    for fold in range(count):
        stop = int(np.searchsorted(middles, len(keys) * (fold + 1) / count))
        stop = min(max(stop, start + 1), len(order) - (count - 1 - fold))
        folds[order[start:stop]] = fold
        start = stop
    return folds[units.of_sample]


class _Units:
    """The samples grouped by key, and numbered in the order of their seeded hashes.

    Attributes:
        of_sample: Each sample's unit.
        sizes: Each unit's number of samples.
    """

    def __init__(self, keys: np.ndarray, strata: np.ndarray, split_seed: int) -> None:
        sort_keys = mix(keys ^ np.uint64(address("hold out", split_seed)))
        _, self.of_sample, self.sizes = np.unique(sort_keys, return_inverse=True, return_counts=True)
        self._strata = self._unit_strata(strata)

    def by_stratum(self) -> list[np.ndarray]:
        """Return the units of each stratum, in order."""
        order = np.argsort(self._strata, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self._strata[order])) + 1)

    def interleaved(self) -> np.ndarray:
        """Return all units, ordered so that any slice has the strata in proportion."""
        quantiles = np.empty(len(self.sizes))
        for members in self.by_stratum():
            sizes = self.sizes[members]
            quantiles[members] = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        return np.argsort(quantiles, kind="stable")

    def _unit_strata(self, strata: np.ndarray) -> np.ndarray:
        """Return each unit's stratum: the dominant one among its samples, or else an extra stratum for mixed units."""
        mixed = int(strata.max()) + 1
        pairs, counts = np.unique(self.of_sample * mixed + strata, return_counts=True)
        unit, stratum = np.divmod(pairs, mixed)
        dominant = counts >= _MIN_PURITY * self.sizes[unit]
        unit_strata = np.full(len(self.sizes), mixed)
        unit_strata[unit[dominant]] = stratum[dominant]
        return unit_strata


def _take_fraction(units: np.ndarray, sizes: np.ndarray, fraction: float) -> np.ndarray:
    """Return the leading `units` that come nearest to `fraction` of their samples, skipping any that is too large."""
    wanted = max(1, round(fraction * sizes[units].sum()))
    eligible = units[sizes[units] <= max(1.5 * wanted, sizes[units].min())]
    middles = np.cumsum(sizes[eligible]) - sizes[eligible] / 2
    count = max(1, int(np.searchsorted(middles, wanted)))
    return eligible[: min(count, len(units) - 1)]
