"""A rank's part of a batch on its device, whole or in microbatches."""

from collections.abc import Callable
from itertools import accumulate

import torch

from trainctl.core.batch import Batch, Microbatch, is_stacked, length, map_columns, microbatch_ranges, rows, to_device
from trainctl.core.data import DataModule
from trainctl.loading.collation import makes_stacked_batches
from trainctl.loading.sampler import LocalBatch
from trainctl.utils.errors import InputError
from trainctl.utils.tree import clone

Prepare = Callable[[Batch, int, int], Batch]
"""Moves samples `start` to `stop` of the step to the device and transforms them."""


class DeviceBatch:
    """A loaded batch that is moved to the device and transformed when it is first asked for.

    A stacked batch is prepared whole and then sliced. Any other is split first, and prepared part by part.
    """

    def __init__(self, loaded: LocalBatch, prepare: Prepare, stacked: bool, may_split: bool = True) -> None:
        """Wrap a batch, without preparing it yet.

        Args:
            loaded: The batch as the loader gave it.
            prepare: Moves and transforms it, or a part of it.
            stacked: Whether the job's batches are stacked once prepared.
            may_split: Whether it may be split after it was prepared whole. False saves a copy.
        """
        self._loaded = loaded
        self._prepare = prepare
        self._stacked = stacked
        # A transform may work in place, and the microbatches may share their memory with the whole.
        self._clones_whole = may_split and (loaded.split is not None or not stacked)
        self._whole: Batch = None
        self._size = None if stacked else loaded.stop - loaded.start
        self._parts: dict[int, list[Microbatch]] = {}

    @classmethod
    def ready(cls, batch: Batch, size: int, stacked: bool) -> "DeviceBatch":
        """Wrap what a task's own `train_step` has made of a batch of `size` samples."""
        loaded = LocalBatch(batch, 0, size, size, split=None if stacked and is_stacked(batch) else _refuse_derived)
        return cls(loaded, lambda batch, start, stop: batch, loaded.split is None, may_split=False)

    @property
    def whole(self) -> Batch:
        """The whole batch, prepared."""
        if self._whole is None:
            loaded = self._loaded
            batch = clone(loaded.batch) if self._clones_whole else loaded.batch
            self._whole = self._prepare(batch, loaded.start, loaded.stop)
        return self._whole

    @property
    def size(self) -> int:
        """The number of samples. An algorithm may change that of a stacked batch."""
        if self._size is None:
            self._size = length(self.whole)
        return self._size

    @property
    def start(self) -> int:
        """The place of its first sample in the step's batch, over all ranks."""
        return self._loaded.start

    @property
    def cuts_by_rows(self) -> bool:
        """Whether any part of it can be sliced further."""
        return self._stacked and self._loaded.split is None

    def parts(self, size: int | None) -> list[Microbatch]:
        """Split it into microbatches of at most `size` samples."""
        if size is None or self.size <= size:
            return [Microbatch(self.whole, self.size)]
        if size not in self._parts:
            self._parts = {size: self._split(size)}
        return self._parts[size]

    def _split(self, size: int) -> list[Microbatch]:
        loaded = self._loaded
        parts = loaded.split(size) if loaded.split else None
        if parts is None and self._stacked:
            return split_stacked(self.whole, size)
        if parts is None:
            parts = split_stacked(loaded.batch, size)
        starts = accumulate((part.size for part in parts), initial=loaded.start)
        return [
            Microbatch(self._prepare(clone(part.batch), start, start + part.size), part.size)
            for part, start in zip(parts, starts, strict=False)
        ]


def split_stacked(batch: Batch, size: int) -> list[Microbatch]:
    """Slice a stacked batch into microbatches of at most `size` samples."""
    if not is_stacked(batch):
        raise InputError(
            "An algorithm or a transform made a batch whose entries do not all have one row for each sample, so it "
            "cannot be split into microbatches. Keep such values outside the batch, or leave microbatch_size unset."
        )
    ranges = microbatch_ranges(length(batch), size)
    return [Microbatch(rows(batch, start, stop), stop - start) for start, stop in ranges]


def has_stacked_batches(data: DataModule, example: LocalBatch, device: torch.device) -> bool:
    """Test whether the data's batches are stacked, both as collated and after its `transform`."""

    def repeated(count: int) -> Batch:
        first = rows(example.batch, 0, 1)
        copies = map_columns(lambda column: _repeat(column, count), first)
        return data.transform(to_device(copies, device), None)

    if example.total == 1 and not is_stacked(example.batch):  # one sample is never split, so nothing else would tell
        return False
    try:
        if example.split is not None and example.split(1) is not None:
            return False
    except Exception:  # a collate function need not take a single sample, as long as no split asks it to
        return False
    return type(data).transform is DataModule.transform or makes_stacked_batches(repeated)


def _repeat(column: Batch, count: int) -> Batch:
    if not isinstance(column, torch.Tensor):
        return column * count
    return torch.cat([column] * count) if column.ndim else column


def _refuse_derived(size: int) -> None:
    raise InputError(
        "The task's train_step gave step.optimize a batch of its own whose entries do not all have one row for each "
        "sample, so it cannot be split into microbatches. Pass on the batch that train_step got and keep other values "
        "in the task, or leave microbatch_size unset."
    )
