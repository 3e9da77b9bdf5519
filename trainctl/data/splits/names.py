"""The names of splits, and reports of their sample counts."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.core.schema import Range
from trainctl.utils.tables import aligned

ValFraction = Annotated[float, Range(0, 0.9, above=True)]


def named_splits(val: Any, test: Any) -> dict[str, Any]:
    """Map split names to their sources, leaving out those that are None.

    `val` is one source, or a dict of several, whose splits are named `val_NAME`. The same goes for `test`.
    """
    splits: dict[str, Any] = {}
    for kind, option in (("val", val), ("test", test)):
        if isinstance(option, dict):
            splits |= {f"{kind}_{name}": source for name, source in option.items()}
        else:
            splits[kind] = option
    return {name: source for name, source in splits.items() if source is not None}


def class_counts(classes: list[str], labels: Mapping[str, np.ndarray]) -> list[str]:
    """Return the lines of a table of sample counts by class and split."""
    counts = [np.bincount(values[values >= 0], minlength=len(classes)) for values in labels.values()]
    rows = [["class", *labels]]
    rows += [[name, *(f"{column[index]:,}" for column in counts)] for index, name in enumerate(classes)]
    rows.append(["total", *(f"{len(values):,}" for values in labels.values())])
    return aligned(rows)


def copies_lines(info: DataInfo) -> list[str]:
    """Return a line for each split that has copies of training samples, saying how many."""
    lines = []
    for split, count in info.copies.items():
        size = info.sizes.get(split)
        if count == size:
            lines.append(
                f"All {count:,} {split} samples are copies of training samples, so its score is a training score."
            )
        else:
            out_of = "" if size is None else f" of the {size:,}"
            lines.append(f"{count:,}{out_of} {split} samples are copies of training samples, which inflate its score.")
    return lines
