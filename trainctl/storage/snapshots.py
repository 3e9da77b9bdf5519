"""Copies of tensors for a checkpoint, in reused memory, since first touching new memory is slow."""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import torch

Kind = tuple[torch.Size, torch.dtype]

_LARGE_BYTES = 1 << 21
_WIPE_ON_FORK = 18  # from Linux's mman.h


class Snapshots:
    """A pool of CPU buffers for the tensors of one checkpoint at a time."""

    def __init__(self) -> None:
        self._spare: defaultdict[Kind, list[torch.Tensor]] = defaultdict(list)
        self._taken: list[torch.Tensor] = []

    def reserve(self, kinds: Iterable[Kind]) -> None:
        """Allocate and touch the buffers of the first save.

        This is meant for a background thread, which must end before the first `take`.
        """
        with suppress(OSError, RuntimeError):  # if memory is short, the save will say so
            for kind in kinds:
                spare = _allocate(*kind)
                ctypes.memset(spare.data_ptr(), 0, spare.nbytes)
                self._spare[kind].append(spare)

    def begin(self) -> None:
        """Start a save. The copies taken so far may now be overwritten."""
        for copy in self._taken:
            self._spare[copy.shape, copy.dtype].append(copy)
        self._taken = []

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a contiguous copy in CPU memory."""
        spares = self._spare[tensor.shape, tensor.dtype]
        self._taken.append(spares.pop() if spares else _allocate(tensor.shape, tensor.dtype))
        return self._taken[-1].copy_(tensor.detach())

    def end(self) -> None:
        """Free the buffers that this save did not use."""
        self._spare.clear()


def _allocate(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    size = shape.numel() * dtype.itemsize
    if size < _LARGE_BYTES or sys.platform != "linux":
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages are quicker to touch. And a loader's worker that is forked later must not keep the old copy alive.
    for advice in (mmap.MADV_HUGEPAGE, _WIPE_ON_FORK):
        with suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
