"""Collecting tensors from all ranks, so that each can compute a coupled loss on the whole step."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from trainctl.core.batch import Batch, columns, map_columns
from trainctl.distributed.strategy import Strategy
from trainctl.utils.errors import RunError
from trainctl.utils.tree import leaves, map_leaves, map_tensors, tensors_in

_ALIGNMENT = 16  # bytes, so that any type can be viewed at a tensor's place in the buffer


def gather_nests(strategy: Strategy, nest: Any) -> list[Any]:
    """All-gather a nest of tensors: return every rank's. This rank's own is returned as it is, with its graph.

    The shapes travel between the hosts, and the values between the devices in one buffer. Nothing waits for a device.
    """
    if strategy.size == 1:
        return [nest]
    outlines = strategy.gather(map_tensors(_Placeholder, nest))
    size = 0
    for placeholder in _placeholders_in(outlines):
        size = placeholder.place_at(size)
    buffer = torch.zeros(size, dtype=torch.uint8, device=strategy.device)
    for placeholder, tensor in zip(_placeholders_in(outlines[strategy.rank]), tensors_in(nest), strict=True):
        placeholder.view(buffer).copy_(tensor.detach())
    buffer = strategy.sum(buffer)  # each byte is zero on all ranks but one
    nests = map_leaves(lambda leaf: leaf.view(buffer) if isinstance(leaf, _Placeholder) else leaf, outlines)
    nests[strategy.rank] = nest
    return nests


def gather_batch(strategy: Strategy, batch: Batch, sizes: list[int], lazy: bool) -> Batch:
    """Join the ranks' stacked batches.

    Args:
        strategy: The ranks.
        batch: This rank's. A rank without samples gives one of the same form.
        sizes: Each rank's number of samples.
        lazy: Whether tensors of several dimensions travel only once they are used. Most losses never read the inputs.
            Every rank must then use them in the same order.
    """

    def is_deferred(column: Any) -> bool:
        return lazy and isinstance(column, torch.Tensor) and column.ndim > 1

    def concatenate(per_rank: list[Any]) -> Any:
        pieces = [piece for piece, size in zip(per_rank, sizes, strict=True) if size]
        if not isinstance(pieces[0], torch.Tensor):
            return [item for piece in pieces for item in piece]
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise RunError(
                "The loss needs the whole step's batch, but the ranks have padded their parts to different lengths. "
                "Pad every sample to one length, or use one device."
            )
        return torch.cat(pieces) if pieces[0].ndim else pieces[0]

    def join(column: Any) -> Any:
        if is_deferred(column):
            return _Deferred.of(column, sum(sizes), lambda: concatenate(gather_nests(strategy, column)))
        return concatenate(list(next(eager)))

    eager = zip(*gather_nests(strategy, [column for column in columns(batch) if not is_deferred(column)]), strict=True)
    return map_columns(join, batch)


class _Placeholder:
    """Stands for a tensor in a nest that is sent as an outline, and knows the tensor's place in the buffer."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape = tuple(tensor.shape)
        self._dtype = tensor.dtype
        self._bytes = tensor.numel() * tensor.element_size()
        self._offset = 0

    def place_at(self, offset: int) -> int:
        """Put the tensor at `offset` in the buffer, and return the offset of the next one."""
        self._offset = offset
        return offset + math.ceil(self._bytes / _ALIGNMENT) * _ALIGNMENT

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self._offset : self._offset + self._bytes].view(self._dtype).view(self._shape)


def _placeholders_in(outline: Any) -> list[_Placeholder]:
    return [leaf for leaf in leaves(outline) if isinstance(leaf, _Placeholder)]


class _Deferred(torch.Tensor):
    """A tensor whose values are fetched by the first operation that needs more than its length, type or device."""

    _fetch: Callable[[], torch.Tensor]
    _WITHOUT_VALUES = frozenset(
        [
            *(torch.Tensor.__len__, torch.Tensor.size, torch.Tensor.dim),
            *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
        ]
    )

    @classmethod
    def of(cls, local_part: torch.Tensor, rows: int, fetch: Callable[[], torch.Tensor]) -> "_Deferred":
        deferred = local_part.new_zeros(()).expand(rows, *local_part.shape[1:]).as_subclass(cls)
        deferred._fetch = cache(fetch)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in cls._WITHOUT_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = map_tensors(
            lambda tensor: tensor._fetch() if isinstance(tensor, cls) else tensor, (args, kwargs or {})
        )
        return function(*args, **kwargs)
