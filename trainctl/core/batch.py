"""Batches. A stacked batch is tensors in a nest of tuples, lists and dicts, with samples along the first dimension.

`length` and `rows` are for stacked batches only. `loading.collation` finds out whether a batch is one.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, ParamSpec

import numpy as np
import torch

from trainctl.utils.errors import InputError
from trainctl.utils.tree import map_leaves

Batch = Any
Arguments = ParamSpec("Arguments")


class Microbatch(NamedTuple):
    """What one forward pass takes: a batch of any form, and the number of samples in it."""

    batch: Batch
    size: int


class WithTargets(NamedTuple):
    """A training batch with further targets for an algorithm's `loss`, such as a teacher's logits.

    The last `transform_batch` may return one. It is split into microbatches as a whole, and the task's `forward` and
    its metrics get only `batch`.
    """

    batch: Batch
    targets: torch.Tensor


def one_row_per_sample(collate: Callable[Arguments, Batch]) -> Callable[Arguments, Batch]:
    """Mark a collate function as one that makes stacked batches, which spares the check before each split.

    Args:
        collate: Every tensor or list in its batches must have one row for each sample: the shape (samples, ...).

    Returns:
        The same function.
    """
    vars(collate)["one_row_per_sample"] = True
    return collate


def declares_rows(collate: Callable[..., Batch]) -> bool:
    """Return whether `one_row_per_sample` has marked this very function. An override does not inherit the mark."""
    return getattr(collate, "one_row_per_sample", False)


def map_columns(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `function` to each tensor, and to each list of per-sample values such as file names."""
    if is_column(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        return {name: map_columns(function, part) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_columns(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def columns(batch: Batch) -> Iterator[Any]:
    """Yield each tensor of the batch, and each list of per-sample values."""
    if is_column(batch):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        for part in parts:
            yield from columns(part)


def length(batch: Batch) -> int:
    """Return the number of samples in a stacked batch."""
    for column in columns(batch):
        if not isinstance(column, torch.Tensor) or column.ndim:
            return len(column)
    raise InputError(
        f"A batch must hold tensors, alone or in tuples and dicts, but this one is a {type(batch).__name__}."
    )


def is_stacked(batch: Batch) -> bool:
    """Return whether the batch looks stacked: it holds only single values, and columns that are equally long."""
    lengths = set()
    unvisited = [batch]
    while unvisited:
        node = unvisited.pop()
        if is_scalar(node):
            continue
        if is_column(node):
            lengths.add(len(node))
        elif isinstance(node, Mapping | tuple | list):
            unvisited += node.values() if isinstance(node, Mapping) else node
        else:
            return False
    return len(lengths) == 1


def rows(batch: Batch, start: int, stop: int) -> Batch:
    """Take samples `start` to `stop` of a stacked batch. Single values are shared by every part."""
    size = length(batch)

    def cut(column: Any) -> Any:
        return column[start:stop] if getattr(column, "ndim", 1) and len(column) == size else column

    return map_columns(cut, batch)


def microbatch_ranges(total: int, size: int) -> list[tuple[int, int]]:
    """Divide `total` samples into runs of at most `size`. A last run of one borrows another, for BatchNorm's sake."""
    edges = [*range(0, total, size), total]
    if size > 2 and len(edges) > 2 and total - edges[-2] == 1:
        edges[-2] -= 1
    return list(pairwise(edges))


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Move a batch's tensors, and its objects that have a `to` method, such as a `PackedSequence`."""
    if type(batch) is tuple and all(type(part) is torch.Tensor and part.device == device for part in batch):
        return batch
    # Only CUDA orders an asynchronous copy before the kernels that read it and keeps its source alive.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
        narrowed = leaf.float() if device.type == "mps" and leaf.dtype is torch.float64 else leaf  # MPS has none
        return narrowed.to(device, non_blocking=non_blocking)

    return map_leaves(move, batch)


def is_column(node: Any) -> bool:
    """Return whether `node` is a tensor, or a list of single values such as file names."""
    if isinstance(node, torch.Tensor):
        return True
    return (
        isinstance(node, list | tuple)
        and bool(node)
        and all(isinstance(item, str | bytes | int | float | None) for item in node)
    )


def is_scalar(node: Any) -> bool:
    if isinstance(node, torch.Tensor):
        return node.ndim == 0
    return isinstance(node, str | bytes | int | float | np.generic | None)
