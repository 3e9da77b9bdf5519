"""The hold-out and the folds of runs in format 1, which chose them by position. Such a run keeps its split."""

import numpy as np

from trainctl.core.draws import address


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask that holds out `fraction` of each class, but never all of one."""
    order = np.random.default_rng(address(seed, "hold out")).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return held


def stratified_folds(strata: np.ndarray, count: int) -> np.ndarray:
    """Return each sample's fold. It does not depend on the run's seed, so trials can be paired by fold across seeds."""
    order = np.random.default_rng(address("folds")).permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.int64)
    folds[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(strata)) % count
    return folds


def group_folds(groups: np.ndarray, strata: np.ndarray, count: int, seed: int | None = None) -> np.ndarray:
    """Return each sample's fold. Whole groups go, largest first, to the fold that has the least of their classes."""
    group_sizes = np.bincount(groups)
    stratum_sizes = np.bincount(strata)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(group_sizes)[:-1])
    order = np.random.default_rng(address("folds", seed)).permutation(len(group_sizes))
    fractions = np.zeros((count, len(stratum_sizes)))  # of each stratum in each fold
    fold_sizes = np.zeros(count)
    folds = np.empty(len(groups), dtype=np.int64)
    for group in order[np.argsort(-group_sizes[order], kind="stable")]:
        group_strata = strata[members[group]]
        overlap = (fractions[:, group_strata] / stratum_sizes[group_strata]).sum(1).round(12)
        fold = np.lexsort((fold_sizes, overlap))[0]
        np.add.at(fractions[fold], group_strata, 1 / stratum_sizes[group_strata])
        fold_sizes[fold] += len(group_strata)
        folds[members[group]] = fold
    return folds


def hold_out_groups(groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask that holds out about `fraction` of the samples in whole groups: at least one, but never all."""
    count = min(int(groups.max()) + 1, max(2, round(1 / min(fraction, 1 - fraction))))
    chosen = group_folds(groups, strata, count, seed) == address(seed, "hold out") % count
    return chosen if fraction <= 0.5 else ~chosen


def hold_out_unstratified(size: int, count: int, seed: int) -> np.ndarray:
    """Return a mask that holds out `count` of `size` samples."""
    held = np.zeros(size, dtype=bool)
    held[np.random.default_rng(address(seed, "hold out")).permutation(size)[:count]] = True
    return held


def number_strata(targets: np.ndarray) -> np.ndarray:
    """Return each sample's quantile bin of the first target, out of up to ten. Ties are broken by position."""
    ranks = np.argsort(np.argsort(targets[:, 0], kind="stable"))
    return ranks * min(10, max(1, len(ranks) // 20)) // len(ranks)
