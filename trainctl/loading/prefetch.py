"""How far loader workers may read ahead, by the memory and the shared memory that there is."""

import math
import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from trainctl.utils.tree import tensors_in

SHARED_MEMORY = Path("/dev/shm")
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_MAX_BYTES_AHEAD = 2 << 30
_MEMORY_FRACTION = 1 / 16  # the batches are held once more in pinned memory, and validation has its own
_SHARED_MEMORY_FRACTION = 0.4  # for one split: training's batches stay there while validation reads
_IN_USE = 2  # batches beside those that are read ahead: the step's, and the one before until it is let go


class Prefetch(NamedTuple):
    """How many workers read, and how far ahead."""

    workers: int
    batches_per_worker: int
    most_shared_bytes: float
    """A larger batch goes through the worker's pipe, which is slower but needs no shared memory."""


def plan_prefetch(batch_bytes: int, workers: int, may_use_fewer: bool, local_ranks: int) -> Prefetch:
    """Read two batches ahead in each worker where they fit, else one, and then use fewer workers if allowed."""
    memory = min(_MAX_BYTES_AHEAD, _memory_limit() * _MEMORY_FRACTION / local_ranks)
    shared = free_shared_memory() * _SHARED_MEMORY_FRACTION / local_ranks
    batches_ahead = 2 * workers
    fits = batches_ahead * batch_bytes <= memory and (batches_ahead + _IN_USE) * batch_bytes <= shared
    depth = 2 if fits else 1
    if depth == 1 and may_use_fewer:
        workers = max(1, min(workers, int(memory // max(1, batch_bytes))))
    return Prefetch(workers, depth, shared / (workers * depth + _IN_USE))


def free_shared_memory() -> float:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf


def size_in_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def for_sending(most_shared_bytes: float, loaded: Any) -> Any:
    """Wrap a worker's result so that it goes through the pipe, if it is too large for shared memory.

    Torch would put each of its tensors in shared memory, and die if that is full.
    """
    return loaded if size_in_bytes(loaded) <= most_shared_bytes else _ByValue(loaded)


def stack_in_private_memory() -> None:
    """Keep `default_collate` from stacking straight into shared memory, as it does in a worker."""
    default_collate_fn_map[torch.Tensor] = lambda batch, collate_fn_map=None: torch.stack(batch)


class _ByValue:
    """A wrapper that unpickles as the value that it holds, whose tensors have travelled as plain bytes."""

    def __init__(self, value: Any) -> None:
        self._pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self._pickled,)


def _memory_limit() -> int:
    """Return the machine's memory in bytes, or less where a container or Slurm has set a limit."""
    limits = [psutil.virtual_memory().total]
    for path in (*_MEMORY_LIMITS, *_own_limit_files()):
        with suppress(OSError, ValueError):  # the file is missing, or says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _own_limit_files() -> list[Path]:
    """Return the limit files of this process's control group and of all above it.

    Outside a container the group lies below the root, and any of them may have the limit.
    """
    try:
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    except OSError:
        return []
    return [Path("/sys/fs/cgroup", cgroup, "memory.max") for cgroup in (group, *group.parents)]
