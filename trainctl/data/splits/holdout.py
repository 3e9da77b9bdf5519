"""Choosing the hold-out and the folds by the samples' contents.

Samples with the same key form a unit, which is never divided. The key is the hash of a sample's input, or of its
group's name. Within each stratum the units are ranked by a hash of their key and of `split_seed`, and the first are
held out. So the order of the samples has no say, and new samples displace only those at the edge.
"""

import numpy as np

from trainctl.core.draws import address
from trainctl.data.io.hashing import mix

_PURE = 0.75  # a group with a smaller share of its commonest class belongs to a stratum of mixed groups


def hold_out_by_class(keys: np.ndarray, strata: np.ndarray, fraction: float, split_seed: int) -> np.ndarray:
    """Whether each sample is held out: about `fraction` of each stratum, at least one unit of it, and never all."""
    units = _Units(keys, strata, split_seed)
    held = np.zeros(len(units.sizes), dtype=bool)
    for members in units.by_stratum():
        held[_first(members, units.sizes, fraction)] = True
    return held[units.of_sample]


def hold_out(keys: np.ndarray, strata: np.ndarray, fraction: float, split_seed: int) -> np.ndarray:
    """Whether each sample is held out: about `fraction` of all, with the strata in proportion as far as it reaches."""
    units = _Units(keys, strata, split_seed)
    held = np.zeros(len(units.sizes), dtype=bool)
    held[_first(units.interleaved(), units.sizes, fraction)] = True
    return held[units.of_sample]


def assign_folds(keys: np.ndarray, strata: np.ndarray, count: int, split_seed: int) -> np.ndarray:
    """Each sample's fold. There must be at least `count` units, and no fold is empty."""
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
    def __init__(self, keys: np.ndarray, strata: np.ndarray, split_seed: int) -> None:
        ranks = mix(keys ^ np.uint64(address("hold out", split_seed)))
        # Units are numbered in the order of their rank.
        _, self.of_sample, self.sizes = np.unique(ranks, return_inverse=True, return_counts=True)
        self._strata = self._commonest(strata)

    def by_stratum(self) -> list[np.ndarray]:
        """The units of each stratum, by rank."""
        order = np.argsort(self._strata, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self._strata[order])) + 1)

    def interleaved(self) -> np.ndarray:
        """All units, in an order of which any stretch has the strata in proportion."""
        places = np.empty(len(self.sizes))
        for members in self.by_stratum():
            sizes = self.sizes[members]
            places[members] = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        return np.argsort(places, kind="stable")

    def _commonest(self, strata: np.ndarray) -> np.ndarray:
        mixed = int(strata.max()) + 1
        pairs, counts = np.unique(self.of_sample * mixed + strata, return_counts=True)
        unit, stratum = np.divmod(pairs, mixed)
        dominant = counts >= _PURE * self.sizes[unit]
        found = np.full(len(self.sizes), mixed)
        found[unit[dominant]] = stratum[dominant]
        return found


def _first(units: np.ndarray, sizes: np.ndarray, fraction: float) -> np.ndarray:
    """The first of `units` that come nearest to `fraction` of their samples. One too large for that is passed over."""
    wanted = max(1, round(fraction * sizes[units].sum()))
    eligible = units[sizes[units] <= max(1.5 * wanted, sizes[units].min())]
    middles = np.cumsum(sizes[eligible]) - sizes[eligible] / 2
    count = max(1, int(np.searchsorted(middles, wanted)))
    return eligible[: min(count, len(units) - 1)]
