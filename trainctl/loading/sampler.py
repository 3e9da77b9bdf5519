"""Which samples a rank gets in each step. It all follows from the seed and the clock, so nothing is replayed."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trainctl.core.batch import Batch, Microbatch
from trainctl.core.clock import Clock


class BatchIndices(NamedTuple):
    """A rank's part of a batch, before it is loaded."""

    epoch: int
    offset: int  # of the whole batch in the epoch's order
    indices: np.ndarray
    start: int  # of this part in the whole batch
    total: int
    microbatch_size: int | None = None  # what the batch is expected to be split by, so that a worker can prepare it


Split = Callable[[int], list[Microbatch] | None]
"""Splits a batch into microbatches of at most that size. It returns None if the batch is stacked, and may be cut."""


class LocalBatch(NamedTuple):
    """Samples `start` to `stop` of a batch of `total`. `batch` is None when that leaves this rank none."""

    batch: Batch
    start: int
    stop: int
    total: int
    ends_epoch: bool = False  # said only by a stream, whose end the clock cannot foresee
    indices: np.ndarray | None = None  # of the samples in their dataset, if it has indices
    split: Split | None = None  # None if the batch is known to be stacked


def part_of(total: int, rank: int, ranks: int) -> tuple[int, int]:
    """Near-equal consecutive parts. Nothing is padded or repeated, and rank 0 is never empty."""
    base, extra = divmod(total, ranks)
    start = rank * base + min(rank, extra)
    return start, start + base + (rank < extra)


def training_slots(
    clock: Clock, order: Callable[[int], np.ndarray], rank: int, ranks: int, one_epoch: bool = False
) -> Iterator[BatchIndices]:
    """From where `clock` stands onward. It runs on a copy of the clock, since workers load ahead of training."""
    clock = copy.copy(clock)

    def slots() -> Iterator[BatchIndices]:
        while True:
            epoch, indices = clock.epoch, order(clock.epoch)
            while clock.epoch == epoch:
                total = clock.next_batch()
                start, stop = part_of(total, rank, ranks)
                yield BatchIndices(
                    epoch, clock.offset, indices[clock.offset + start : clock.offset + stop], start, total
                )
                clock.advance(total)
            if one_epoch:
                return

    return slots()


def group_of(total: int, rank: int, size: int) -> tuple[int, int]:
    """Consecutive parts of exactly `size`, as far as `total` reaches. They do not depend on the number of ranks."""
    return min(total, rank * size), min(total, (rank + 1) * size)


def evaluation_slots(samples: int, per_rank: int, rank: int, ranks: int, grouped: bool = False) -> list[BatchIndices]:
    """Each sample once, in order. Every rank gets equally many slots. If `grouped`, they are cut by `group_of`."""
    slots = []
    for offset in range(0, samples, per_rank * ranks):
        total = min(per_rank * ranks, samples - offset)
        start, stop = group_of(total, rank, per_rank) if grouped else part_of(total, rank, ranks)
        slots.append(BatchIndices(0, offset, np.arange(offset + start, offset + stop), start, total))
    return slots
