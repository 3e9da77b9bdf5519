"""Letting a dataset use idle cores while its samples are read in the training process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class ReadsAhead:
    """A dataset that can prepare its next samples on other threads.

    Samples are read one by one, since each seeds the global RNGs. Work that uses no random numbers need not wait.
    """

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        """Return a context inside which exactly `indices` are read, in this order, using up to `threads` threads."""
        raise NotImplementedError


def reading_ahead(dataset: Any, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
    """Return the dataset's `reading_ahead` context if it has one and there are threads to spare."""
    return dataset.reading_ahead(indices, threads) if threads > 1 and isinstance(dataset, ReadsAhead) else nullcontext()
