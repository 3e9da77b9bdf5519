"""Dividing labelled samples, and counting them."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from trainctl.core.draws import address
from trainctl.core.schema import Range

ValFraction = Annotated[float, Range(0, 0.9, above=True)]


def named_splits(val: Any, test: Any) -> dict[str, Any]:
    """`val` is one source, or several by name, which become `val_NAME`; likewise `test`."""
    found: dict[str, Any] = {}
    for kind, given in (("val", val), ("test", test)):
        found |= {f"{kind}_{name}": each for name, each in given.items()} if isinstance(given, dict) else {kind: given}
    return {name: each for name, each in found.items() if each is not None}


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices to train on and to validate on, with `fraction` of each class held out, but never all of one."""
    order = np.random.default_rng(address(seed, "hold out")).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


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


def class_counts(classes: list[str], labels: Mapping[str, np.ndarray]) -> list[str]:
    """A table of samples by class and split."""
    counts = [np.bincount(values[values >= 0], minlength=len(classes)) for values in labels.values()]
    rows = [["class", *labels]]
    rows += [[name, *(f"{column[index]:,}" for column in counts)] for index, name in enumerate(classes)]
    rows.append(["total", *(f"{len(values):,}" for values in labels.values())])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
