"""What can be known about the batches of a ready `DataLoader`, whose samples trainctl never sees."""

from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from trainctl.core.batch import Batch, declares_rows, is_stacked, length
from trainctl.core.draws import generators_kept
from trainctl.loading.collation import split_collated
from trainctl.loading.readers import disposable
from trainctl.utils.errors import InputError
from trainctl.utils.tree import clone

_PROBED_SAMPLES = 16

CANNOT_SPLIT = (
    "The DataLoader's batches cannot be split over microbatches or devices, since it is not certain that each entry "
    "has one row for each sample. Pass its dataset, with the collate function as a DataModule's collate; or use one "
    "device without microbatch_size. If each entry does have such rows, wrap collate_fn in trainctl.one_row_per_sample."
)


def loader_size(loader: DataLoader[Any]) -> int | None:
    """Count the samples in an epoch, or return None if the loader cannot say."""
    batches: Any = loader.batch_sampler
    try:
        if type(batches) is not BatchSampler:
            return sum(map(len, batches)) if hasattr(batches, "__len__") else None
        size = len(loader.dataset if isinstance(loader.dataset, IterableDataset) else batches.sampler)  # type: ignore[arg-type]
    except TypeError:
        return None
    return size - size % batches.batch_size if batches.drop_last else size


class ReadyLoader:
    """Counts the samples in a loader's batches, and tells whether they may be cut by rows."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._declared = loader.collate_fn is default_collate or declares_rows(loader.collate_fn)

    def count(self, batch: Batch, position: int) -> int:
        """Count the samples in `batch`, which comes after `position` others in the epoch."""
        batch_size = getattr(self._loader.batch_sampler, "batch_size", None)
        if self._declared or batch_size is None or is_stacked(batch):
            return length(batch)
        return batch_size if self._size is None else max(1, min(batch_size, self._size - position))

    def can_cut(self, batch: Batch) -> bool:
        """Return whether each entry of `batch` is known to have one row for each sample."""
        return self._declared or (is_stacked(batch) and self._collates_rows)

    def require_cut(self, batch: Batch) -> None:
        if not self.can_cut(batch):
            raise InputError(CANNOT_SPLIT)

    @cached_property
    def _size(self) -> int | None:
        return loader_size(self._loader)

    @cached_property
    def _collates_rows(self) -> bool:
        """Whether the collate function makes a stacked batch of the dataset's first samples."""
        if self._loader.batch_sampler is None:  # the dataset makes the batches
            return False
        dataset = disposable(self._loader.dataset)
        collate = self._loader.collate_fn
        with generators_kept(), suppress(LookupError, TypeError):  # the dataset's keys may not be numbers from 0
            if isinstance(dataset, IterableDataset):
                samples = list(islice(dataset, _PROBED_SAMPLES))
            else:
                samples = [dataset[index] for index in range(min(_PROBED_SAMPLES, len(dataset)))]
            return split_collated(collate, collate(clone(samples)), samples, 1) is None
        return False
