"""Naming splits, and counting their samples."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.core.schema import Range

ValFraction = Annotated[float, Range(0, 0.9, above=True)]


def named_splits(val: Any, test: Any) -> dict[str, Any]:
    """`val` is one source, or several by name, which become `val_NAME`; likewise `test`."""
    found: dict[str, Any] = {}
    for kind, given in (("val", val), ("test", test)):
        found |= {f"{kind}_{name}": each for name, each in given.items()} if isinstance(given, dict) else {kind: given}
    return {name: each for name, each in found.items() if each is not None}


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


def copies_lines(info: DataInfo) -> list[str]:
    """Say how many samples of each split have their input in the training split too."""
    lines = []
    for split, count in info.copies.items():
        size = info.sizes.get(split)
        if count == size:
            lines.append(f"All {count:,} {split} samples are copies of training samples, so its score is one on those.")
        else:
            of = "" if size is None else f" of the {size:,}"
            lines.append(f"{count:,}{of} {split} samples are copies of training samples, which flatter its score.")
    return lines
