"""The hold-out and the folds of a run in format 1, which were drawn by position. Such a run keeps its split."""

import numpy as np

from trainctl.core.draws import address


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each sample is held out: `fraction` of each class, but never all of one."""
    order = np.random.default_rng(address(seed, "hold out")).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return held


def stratified_folds(strata: np.ndarray, count: int) -> np.ndarray:
    """Each sample's fold. The run's seed has no say, so that trials with different seeds can be paired by fold."""
    order = np.random.default_rng(address("folds")).permutation(len(strata))
    folds = np.empty(len(strata), dtype=np.int64)
    folds[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(strata)) % count
    return folds


def group_folds(groups: np.ndarray, strata: np.ndarray, count: int, seed: int | None = None) -> np.ndarray:
    """Each sample's fold, with whole groups dealt out, largest first, to the fold that has least of their classes."""
    sizes, totals = np.bincount(groups), np.bincount(strata)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1])
    order = np.random.default_rng(address("folds", seed)).permutation(len(sizes))
    shares, loads = np.zeros((count, len(totals))), np.zeros(count)
    folds = np.empty(len(groups), dtype=np.int64)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own = strata[members[group]]
        fold = np.lexsort((loads, (shares[:, own] / totals[own]).sum(1).round(12)))[0]
        np.add.at(shares[fold], own, 1 / totals[own])
        loads[fold] += len(own)
        folds[members[group]] = fold
    return folds


def hold_out_groups(groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each sample is held out: whole groups, at least one and never all, that make up about `fraction`."""
    count = min(int(groups.max()) + 1, max(2, round(1 / min(fraction, 1 - fraction))))
    chosen = group_folds(groups, strata, count, seed) == address(seed, "hold out") % count
    return chosen if fraction <= 0.5 else ~chosen


def hold_out_unstratified(size: int, count: int, seed: int) -> np.ndarray:
    """Whether each of `size` samples is among the `count` that are held out."""
    held = np.zeros(size, dtype=bool)
    held[np.random.default_rng(address(seed, "hold out")).permutation(size)[:count]] = True
    return held


def number_strata(targets: np.ndarray) -> np.ndarray:
    """Up to ten bands of the first target. Equal values are told apart by their position."""
    ranks = np.argsort(np.argsort(targets[:, 0], kind="stable"))
    return ranks * min(10, max(1, len(ranks) // 20)) // len(ranks)
