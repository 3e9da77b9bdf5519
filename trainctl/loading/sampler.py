"""Which samples a rank gets in each step. It all follows from the seed and the clock, so nothing is replayed."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trainctl.core.batch import Batch, Microbatch
from trainctl.core.clock import Clock
from trainctl.loading.orders import spread_copies


class BatchIndices(NamedTuple):
    """The indices of a rank's part of a batch, before it is loaded. One of these is called a slot."""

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
    ends_epoch: bool = False  # set only by a stream, whose end the clock cannot foresee
    indices: np.ndarray | None = None  # of the samples in their dataset, if it has indices
    split: Split | None = None  # None if the batch is known to be stacked


def part_of(total: int, rank: int, ranks: int) -> tuple[int, int]:
    """Return the start and stop of a rank's part of `total` samples.

    The parts are consecutive and nearly equal. Nothing is padded or repeated, and rank 0's is never empty.
    """
    base, extra = divmod(total, ranks)
    start = rank * base + min(rank, extra)
    size = base + 1 if rank < extra else base
    return start, start + size


def training_indices(
    clock: Clock, order: Callable[[int], np.ndarray], rank: int, ranks: int, one_epoch: bool = False, repeats: int = 1
) -> Iterator[BatchIndices]:
    """Yield the indices of this rank's part of each training batch, from where `clock` stands.

    It runs on a copy of the clock, since workers load ahead of training.

    Args:
        clock: The position and the batch size.
        order: Returns the order of the samples in an epoch.
        rank: This rank.
        ranks: The number of ranks.
        one_epoch: Whether to stop at the end of the epoch. Otherwise there is no end.
        repeats: How many times in a row `order` has each sample. The copies are spread over their batch.
    """
    clock = copy.copy(clock)

    def slots() -> Iterator[BatchIndices]:
        while True:
            epoch = clock.epoch
            epoch_order = order(epoch)
            while clock.epoch == epoch:
                total = clock.next_batch()
                start, stop = part_of(total, rank, ranks)
                batch = epoch_order[clock.offset : clock.offset + total]
                if repeats > 1:
                    batch = spread_copies(batch, repeats)
                yield BatchIndices(epoch, clock.offset, batch[start:stop], start, total)
                clock.advance(total)
            if one_epoch:
                return

    return slots()


def group_of(total: int, rank: int, size: int) -> tuple[int, int]:
    """Return the start and stop of a rank's `size` samples, as far as `total` reaches.

    Unlike those of `part_of`, these parts do not depend on the number of ranks.
    """
    return min(total, rank * size), min(total, (rank + 1) * size)


def evaluation_indices(samples: int, per_rank: int, rank: int, ranks: int, grouped: bool = False) -> list[BatchIndices]:
    """Return the indices of this rank's evaluation batches. Over all ranks, each sample occurs once, in order.

    Every rank gets equally many batches. If `grouped`, they are divided by `group_of`.
    """
    slots = []
    for offset in range(0, samples, per_rank * ranks):
        total = min(per_rank * ranks, samples - offset)
        start, stop = group_of(total, rank, per_rank) if grouped else part_of(total, rank, ranks)
        slots.append(BatchIndices(0, offset, np.arange(offset + start, offset + stop), start, total))
    return slots
