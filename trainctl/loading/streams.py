"""Data that can only be read in order: an `IterableDataset`, or a ready `DataLoader`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainctl.core.batch import Batch, length, rows
from trainctl.core.clock import Clock
from trainctl.core.draws import address, seed_cpu
from trainctl.core.errors import InputError
from trainctl.core.messages import log
from trainctl.loading.sampler import Share, part_of

_END = object()


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__")


def size_of(dataset: Any) -> int | None:
    """Samples in a pass over a dataset or a stream, if it can say."""
    try:
        if not isinstance(dataset, DataLoader):
            return len(dataset)
        if dataset.batch_size is None:
            return None
        source: Any = dataset.dataset if isinstance(dataset.dataset, IterableDataset) else dataset.sampler
        return len(source) - (len(source) % dataset.batch_size if dataset.drop_last else 0)
    except TypeError:
        return None


class Stream:
    """Every rank reads all of it and keeps its own part of each batch, so the batches do not depend on the ranks."""

    def __init__(
        self, source: Any, collate: Callable[[list[Any]], Batch], place: tuple[object, ...], rank: int, ranks: int
    ) -> None:
        self._source, self._collate, self._place = source, collate, place
        self._rank, self._ranks = rank, ranks
        self._batched = isinstance(source, DataLoader)
        self._stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._state: Any = None
        self._restored = False

    def training(self, clock: Clock, refresh: Callable[[int], None]) -> Iterator[Share]:
        while True:
            epoch, restored, self._restored = clock.epoch, self._restored, False
            refresh(epoch)
            if clock.offset and not restored:
                log.info(f"The training data has no state_dict, so its first {clock.offset:,} samples are read again.")
            empty = True
            for share in self._epoch(epoch, clock.next_batch, clock.offset, replay=not restored):
                empty = False
                yield share
                if clock.epoch != epoch:
                    break
            if empty and not restored:  # one restored at its very end has nothing left, and starts over
                raise InputError(f"The training data gave no batch in epoch {epoch + 1}. Can it be iterated twice?")

    def evaluation(self, per_rank: int, limit: int | None) -> Iterator[Share]:
        seen = 0

        def size() -> int:
            return per_rank * self._ranks if limit is None else min(per_rank * self._ranks, limit - seen)

        for share in self._epoch(0, size, 0, replay=False):
            yield share
            seen += share.total
            if limit is not None and seen >= limit:
                return

    def example(self, size: int) -> Batch:
        """The first samples, leaving the source where it was."""
        state = copy.deepcopy(self._source.state_dict()) if self._stateful else None
        whole = Stream(self._source, self._collate, self._place, 0, 1)
        share = next(whole.evaluation(size, size), None)
        if self._stateful:
            self._source.load_state_dict(state)
        return None if share is None else rows(share.batch, 0, size)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._state is None else {"source": self._state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stateful and state:
            self._source.load_state_dict(state["source"])
            self._state, self._restored = state["source"], True

    def _epoch(self, epoch: int, size: Callable[[], int], offset: int, replay: bool) -> Iterator[Share]:
        items = self._items(epoch, offset, replay)
        ahead = next(items)
        while ahead is not _END:
            taken = [ahead]
            while not self._batched and len(taken) < size() and (ahead := next(items)) is not _END:
                taken.append(ahead)
            # One item is read ahead to learn whether the epoch ends here. The state must be from before that.
            self._remember()
            if ahead is not _END:
                ahead = next(items)
            if ahead is _END:
                self._remember()
            yield self._share(taken, ahead is _END)

    def _items(self, epoch: int, offset: int, replay: bool) -> Iterator[Any]:
        position = 0 if replay else offset
        seed_cpu(address(*self._place, epoch))
        iterator = iter(self._source)
        while True:
            seed_cpu(address(*self._place, epoch, position))
            item = next(iterator, _END)
            if item is _END or position >= offset:
                yield item
            position += length(item) if self._batched and item is not _END else 1

    def _remember(self) -> None:
        if self._stateful:
            self._state = copy.deepcopy(self._source.state_dict())

    def _share(self, taken: list[Any], last: bool) -> Share:
        total = length(taken[0]) if self._batched else len(taken)
        start, stop = part_of(total, self._rank, self._ranks)
        if start == stop:
            return Share(None, start, stop, total, last)
        batch = rows(taken[0], start, stop) if self._batched else self._collate(taken[start:stop])
        return Share(batch, start, stop, total, last)
