"""Splitting a batch that a user's collate function made, without guessing what its parts mean.

The function itself shows how its batches are laid out. Where each entry has a row for each sample, the whole batch is
cut, so that its padding and its random draws do not depend on the split. Any other batch, such as one with a flat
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
    ROWS = "one item for each sample"
    CONSTANT = "the same for any number of samples"
    DRAWN = "drawn once for the batch"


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
        The microbatches, or None if the batch is stacked, so that `core.batch.rows` cuts it rightly.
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
    """Whether `repeated(count)`, a batch of `count` copies of one sample, is one that `core.batch.rows` may cut."""
    try:
        return _is_stacked(repeated(2), _find_layout(repeated))
    except _CannotCut:
        return False


def _find_layout(repeated: Callable[[int], Batch]) -> _Layout:
    """Copies of one sample need no padding, so whatever differs between their rows follows from their position."""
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
        return {key: _compare(*each) for key, each in entries.items()}
    if equal(one, two) and not is_random:
        return _Entry.CONSTANT
    if is_random and is_scalar(two):
        return _Entry.DRAWN
    raise _CannotCut


def _cut(whole: Any, layout: _Layout, collated: Any, span: slice, total: int) -> Any:
    """Take `span` of `whole`. `collated` was made of the same samples alone, and must bear the layout out."""
    if isinstance(layout, dict):
        entries = _matching_children(whole, collated, layout)
        return rebuild(whole, {key: _cut(own, kind, other, span, total) for key, (own, other, kind) in entries.items()})
    if layout is _Entry.ROWS and _count_rows(whole) == total and _count_rows(collated) == span.stop - span.start:
        return whole[span]
    if layout is _Entry.DRAWN or (layout is _Entry.CONSTANT and equal(whole, collated)):
        return whole
    raise _CannotCut


def _is_stacked(node: Any, layout: _Layout) -> bool:
    if isinstance(layout, dict):
        if not isinstance(node, Mapping | tuple | list) or is_column(node):
            return False
        return all(_is_stacked(child, kind) for child, kind in _matching_children(node, layout).values())
    return is_column(node) if layout is _Entry.ROWS else is_scalar(node)


def _matching_children(*nodes: Any) -> dict[Any, tuple[Any, ...]]:
    """The children of containers that have the same keys, side by side."""
    contents = [found for found in map(children, nodes) if found is not None]
    if len(contents) < len(nodes) or any(each.keys() != contents[0].keys() for each in contents):
        raise _CannotCut
    return {key: tuple(each[key] for each in contents) for key in contents[0]}


def _count_rows(node: Any) -> int | None:
    if isinstance(node, torch.Tensor):
        return len(node) if node.ndim and node.layout is torch.strided else None
    if isinstance(node, np.ndarray):
        return len(node) if node.ndim else None
    return len(node) if type(node) in (list, tuple) else None
