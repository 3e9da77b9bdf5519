"""Dividing labelled samples, and counting them."""

from collections.abc import Mapping

import numpy as np

from trainctl.core.draws import address


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices to train on and to validate on, with `fraction` of each class held out, but never all of one."""
    order = np.random.default_rng(address(seed, "hold out")).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def class_counts(classes: list[str], labels: Mapping[str, np.ndarray]) -> list[str]:
    """A table of samples by class and split."""
    counts = [np.bincount(values[values >= 0], minlength=len(classes)) for values in labels.values()]
    rows = [["class", *labels]]
    rows += [[name, *(f"{column[index]:,}" for column in counts)] for index, name in enumerate(classes)]
    rows.append(["total", *(f"{len(values):,}" for values in labels.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
