"""A batch is tensors in any nest of tuples, lists and dicts, with samples along the first dimension."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trainctl.core.errors import InputError

Batch = Any


def map_columns(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Apply `function` to each tensor, and to each list of per-sample values such as file names."""
    if _is_column(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        return {name: map_columns(function, part) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_columns(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def columns(batch: Batch) -> Iterator[Any]:
    if _is_column(batch):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns(part)


def length(batch: Batch) -> int:
    for column in columns(batch):
        if not isinstance(column, torch.Tensor) or column.ndim:
            return len(column)
    raise InputError(
        f"A batch must hold tensors, alone or in tuples and dicts, but this one is a {type(batch).__name__}."
    )


def rows(batch: Batch, start: int, stop: int) -> Batch:
    """Samples `start` to `stop`. What is not one value per sample is shared by every part."""
    size = length(batch)

    def cut(column: Any) -> Any:
        return column[start:stop] if getattr(column, "ndim", 1) and len(column) == size else column

    return map_columns(cut, batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    if type(batch) is tuple and all(type(part) is torch.Tensor and part.device == device for part in batch):
        return batch
    # Only CUDA orders an asynchronous copy before the kernels that read it and keeps its source alive.
    non_blocking = device.type == "cuda"

    def move(column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return column
        narrowed = column.float() if device.type == "mps" and column.dtype is torch.float64 else column  # MPS has none
        return narrowed.to(device, non_blocking=non_blocking)

    return map_columns(move, batch)


def _is_column(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return True
    return (
        isinstance(part, list | tuple)
        and bool(part)
        and all(isinstance(item, str | int | float | None) for item in part)
    )
