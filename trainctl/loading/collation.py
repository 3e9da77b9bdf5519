"""Splitting a batch that a user's collate function made, without guessing what its parts mean.

The function itself shows how its batches are laid out. Where each entry has a row for each sample, the whole batch is
cut, so that its padding and its random numbers do not depend on the split. Any other batch, such as one with a flat
table of boxes or with time as its first dimension, is collated again, one microbatch at a time.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, Microbatch, is_column, is_scalar, microbatch_ranges
from trainctl.utils.tree import children, clone, equal, rebuild

Collate = Callable[[list[Any]], Batch]


class _Entry(Enum):
    """How an entry of a batch depends on its samples."""

    ROWS = "one item for each sample"
    CONSTANT = "the same for any number of samples"
    RANDOM = "chosen at random, once for the batch"


_Layout = _Entry | dict[Any, "_Layout"]


class _CannotCut(Exception):
    """Some entry of the batch neither has a row for each sample nor is shared by all of them."""


def split_collated(collate: Collate, batch: Batch, samples: list[Any], size: int) -> list[Microbatch] | None:
    """Split `batch`, which `collate` made of `samples`, into microbatches of at most `size`.

    Args:
        collate: It is given copies, since some collate functions change their samples.
        batch: The whole batch.
        samples: As they were before they were collated.
        size: The most samples in a microbatch.

    Returns:
        The microbatches, or None if the batch is stacked, so that `core.batch.rows` slices it correctly.
    """
    ranges = microbatch_ranges(len(samples), size)
    collated = [Microbatch(collate(clone(samples[start:stop])), stop - start) for start, stop in ranges]
    try:
        layout = _find_layout(lambda count: collate(clone([samples[0]] * count)))
        cut = [
            Microbatch(_cut(batch, layout, part.batch, slice(*span), len(samples)), part.size)
            for span, part in zip(ranges, collated, strict=True)
        ]
    except _CannotCut:
        return collated
    return None if _is_stacked(batch, layout) else cut


def makes_stacked_batches(repeated: Callable[[int], Batch]) -> bool:
    """Return whether `repeated(count)`, a batch of `count` copies of one sample, is stacked."""
    try:
        return _is_stacked(repeated(2), _find_layout(repeated))
    except _CannotCut:
        return False


def _find_layout(repeated: Callable[[int], Batch]) -> _Layout:
    """Find the layout by comparing batches of one and two copies of a sample.

    Copies need no padding, so whatever differs between their rows follows from their position.
    """
    try:
        batches = [repeated(1), repeated(2), repeated(2)]
    except Exception:  # the user's code was not written for such batches
        raise _CannotCut from None
    return _compare(*batches)


def _compare(one: Any, two: Any, two_again: Any) -> _Layout:
    is_random = not equal(two, two_again)
    if _count_rows(one) == 1 and _count_rows(two) == 2:
        same_shape = getattr(one, "shape", (1,))[1:] == getattr(two, "shape", (2,))[1:]
        if same_shape and (is_random or equal(two[0], two[1])):
            return _Entry.ROWS
        raise _CannotCut
    if children(two) is not None:
        entries = _matching_children(one, two, two_again)
        return {key: _compare(*nodes) for key, nodes in entries.items()}
    if equal(one, two) and not is_random:
        return _Entry.CONSTANT
    if is_random and is_scalar(two):
        return _Entry.RANDOM
    raise _CannotCut


def _cut(whole: Any, layout: _Layout, collated: Any, span: slice, total: int) -> Any:
    """Take `span` of `whole`. `collated` was made of the same samples alone, and must confirm the layout."""
    if isinstance(layout, dict):
        entries = _matching_children(whole, collated, layout)
        parts = {}
        for key, (whole_child, collated_child, child_layout) in entries.items():
            parts[key] = _cut(whole_child, child_layout, collated_child, span, total)
        return rebuild(whole, parts)
    if layout is _Entry.ROWS and _count_rows(whole) == total and _count_rows(collated) == span.stop - span.start:
        return whole[span]
    if layout is _Entry.RANDOM or (layout is _Entry.CONSTANT and equal(whole, collated)):
        return whole
    raise _CannotCut


def _is_stacked(node: Any, layout: _Layout) -> bool:
    if isinstance(layout, dict):
        if not isinstance(node, Mapping | tuple | list) or is_column(node):
            return False
        return all(_is_stacked(child, kind) for child, kind in _matching_children(node, layout).values())
    return is_column(node) if layout is _Entry.ROWS else is_scalar(node)


def _matching_children(*nodes: Any) -> dict[Any, tuple[Any, ...]]:
    """Return the children of containers that have the same keys, side by side."""
    contents = [entries for entries in map(children, nodes) if entries is not None]
    if len(contents) < len(nodes) or any(entries.keys() != contents[0].keys() for entries in contents):
        raise _CannotCut
    return {key: tuple(entries[key] for entries in contents) for key in contents[0]}


def _count_rows(node: Any) -> int | None:
    if isinstance(node, torch.Tensor):
        return len(node) if node.ndim and node.layout is torch.strided else None
    if isinstance(node, np.ndarray):
        return len(node) if node.ndim else None
    return len(node) if type(node) in (list, tuple) else None
