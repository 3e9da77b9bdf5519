"""Letting a dataset use idle cores while its samples are read in the training process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class ReadsAhead:
    """Samples are read one by one, since each seeds the global generators. Work that draws nothing need not wait."""

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        """Within it, exactly these samples are asked for, in this order."""
        raise NotImplementedError


def reading_ahead(dataset: Any, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
    return dataset.reading_ahead(indices, threads) if threads > 1 and isinstance(dataset, ReadsAhead) else nullcontext()
