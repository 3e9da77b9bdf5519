"""Finding the columns that give the label away."""

from typing import Literal

import numpy as np

Leak = Literal["copy", "predictor"]
"""A column is the label in another spelling or unit, or else it predicts the label almost without error."""

_MIN_ROWS = 30
_MAX_CLASS_ERROR = 0.02  # of the error of guessing
_MAX_RANK_ERROR = 0.002  # likewise, for the squared difference of ranks


def find_leak(values: np.ndarray, is_ordered: bool, labels: np.ndarray, labels_are_numbers: bool) -> Leak | None:
    """Test whether one column gives the label away.

    With the rows sorted by the column, each row's label is predicted to be that of its neighbour.

    Args:
        values: The column: numbers with NaN for gaps, or the codes of categories.
        is_ordered: Whether they are numbers, so that rows with different values are neighbours too.
        labels: Each row's number, or the code of its class.
        labels_are_numbers: Which of the two they are.
    """
    count = len(labels)
    distinct_labels, label_codes, label_counts = np.unique(labels, return_inverse=True, return_counts=True)
    if count < _MIN_ROWS or len(distinct_labels) < 2:
        return None
    _, codes = np.unique(values, return_inverse=True)
    if labels_are_numbers:
        if is_ordered and _is_linear(values, labels):
            return "copy"
    elif codes.max() + 1 == len(distinct_labels) == len(np.unique(codes * len(distinct_labels) + label_codes)):
        return "copy"

    # Equal values are shuffled, since the file may be sorted by its label.
    order = np.lexsort((np.random.default_rng(0).permutation(count), codes))
    are_neighbours = np.full(count - 1, True) if is_ordered else np.diff(codes[order]) == 0
    if are_neighbours.sum() < count / 2:
        return None
    if labels_are_numbers:
        ranks = (np.cumsum(label_counts) - label_counts / 2)[label_codes]
        error = np.square(np.diff(ranks[order])[are_neighbours]).mean() / (2 * ranks.var())
        return "predictor" if error <= _MAX_RANK_ERROR else None
    changes = (np.diff(label_codes[order]) != 0)[are_neighbours].sum()
    unavoidable = len(distinct_labels) - 1 if is_ordered else 0
    by_chance = are_neighbours.sum() * (1 - np.square(label_counts / count).sum())
    if by_chance < 10 + 2 * unavoidable:  # too few rows of the rarer classes to tell
        return None
    return "predictor" if changes - unavoidable <= _MAX_CLASS_ERROR * by_chance else None


def _is_linear(values: np.ndarray, labels: np.ndarray) -> bool:
    known = ~np.isnan(values)
    if known.mean() < 0.9 or not values[known].std() or not labels[known].std():
        return False
    return bool(abs(np.corrcoef(values[known], labels[known])[0, 1]) > 1 - 1e-7)
