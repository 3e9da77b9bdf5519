"""Data that can only be read in order: an `IterableDataset`, or a ready `DataLoader`."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from trainctl.core.batch import Batch, Microbatch, declares_rows, rows
from trainctl.core.clock import Clock
from trainctl.core.draws import address, generators_kept, seed_cpu
from trainctl.loading.collation import Collate, split_collated
from trainctl.loading.ready_loader import ReadyLoader, loader_size
from trainctl.loading.sampler import LocalBatch, group_of, part_of
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.tree import clone

_END = object()
# A source cannot be asked twice where it starts: many give the place last read, not the one last loaded.
_start_positions: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_stream(dataset: Any) -> bool:
    """Return whether the dataset can only be read in order."""
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__")


def size_of(dataset: Any) -> int | None:
    """Return the number of samples in an epoch of a dataset or a stream, or None if it is unknown."""
    if isinstance(dataset, DataLoader):
        return loader_size(dataset)
    try:
        return len(dataset)
    except TypeError:
        return None


class Stream:
    """Reads batches from a source that has no indices.

    Every rank reads all of it and keeps its own part of each batch, so the batches do not depend on the ranks.
    """

    def __init__(self, source: Any, collate: Collate, place: tuple[object, ...], rank: int, ranks: int) -> None:
        self._source = _Source(source)
        self._collate = collate
        self._place = place
        self._rank = rank
        self._ranks = ranks
        self._saved: dict[str, Any] = {}  # where the last batch of training left the source
        self._ahead: list[Any] = []  # read, and not yet handed out

    def training(self, clock: Clock, refresh: Callable[[int], Any], whole: bool) -> Iterator[LocalBatch]:
        """Yield this rank's part of each training batch, without end.

        Args:
            clock: Where the run stands. The caller advances it after each batch.
            refresh: Called with the number of each epoch before it begins. It may return another source.
            whole: Whether every rank keeps all of each batch.
        """
        needs_seek = True  # whether the source stands elsewhere than `_saved` says
        while True:
            epoch = clock.epoch
            saved = self._saved
            if needs_seek and not clock.offset:
                self._source.seek(saved.get("source", self._source.start), saved.get("generators_after"))
            refreshed = refresh(epoch)
            if refreshed is not None and refreshed is not self._source.data:
                self._source = _Source(refreshed)
            self._source.set_epoch(epoch)
            if clock.offset:
                self._source.seek(saved.get("source", self._source.start), saved.get("generators"))
            for local_batch in self._training_epoch(clock, whole):
                yield local_batch
                if clock.epoch != epoch:
                    break
            needs_seek = not local_batch.ends_epoch  # the clock ended the epoch, and what was read ahead is given back

    def evaluation(self, per_rank: int, limit: int | None, grouped: bool = False) -> Iterator[LocalBatch]:
        """Yield this rank's batches of up to `limit` samples in all, from the start. The source is rewound afterwards.

        If `grouped`, the batches do not depend on the number of ranks: each has `per_rank` samples, or is one of a
        ready loader's batches.
        """
        source = self._source
        generators = self._source.generator_states()
        source.seek(source.start)
        try:
            items = self._items(0, 0)
            if source.loader:
                yield from self._loader_evaluation(source.loader, items, limit, grouped)
                return
            limited = islice(items, limit)
            while taken := list(islice(limited, per_rank * self._ranks)):
                total = len(taken)
                span = group_of(total, self._rank, per_rank) if grouped else part_of(total, self._rank, self._ranks)
                yield self._local_batch(taken, *span, total)
        finally:
            source.seek(source.start, generators)

    def first(self, count: int, batch_size: int, shrink: bool = False) -> Iterator[LocalBatch]:
        """Yield the first `count` samples on any rank. With `shrink`, slice a ready loader's batches if possible."""
        loader = self._source.loader
        for local_batch in Stream(self._source.data, self._collate, self._place, 0, 1).evaluation(batch_size, count):
            if shrink and loader and local_batch.total > batch_size and loader.can_cut(local_batch.batch):
                yield LocalBatch(rows(local_batch.batch, 0, batch_size), 0, batch_size, batch_size)
            else:
                yield local_batch

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._saved)
        if self._ahead and "source" not in state:  # a resume will replay the epoch, and check it against this
            state["next"] = _digest(self._ahead[0])
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _training_epoch(self, clock: Clock, whole: bool) -> Iterator[LocalBatch]:
        source = self._source
        generators = self._source.generator_states()
        items = self._resume_epoch(clock) if clock.offset else self._start_epoch(clock.epoch)
        # What is read ahead shows whether the epoch ends here. The next batch must be able to take all of it.
        least_batch = min(clock.least_batch, clock.batch_size, *(size for _, size in clock.batch_schedule))
        lookahead = 1 if source.batched else least_batch
        while True:
            missing = 0 if source.batched else clock.next_batch() - len(self._ahead)
            taken = self._ahead + list(islice(items, missing))
            position = source.position()
            self._ahead = list(islice(items, lookahead))
            ends_epoch = len(self._ahead) < lookahead
            if ends_epoch:
                position = source.position()
                self._ahead = []
            self._saved = position
            if generators:
                self._saved |= {"generators": generators, "generators_after": source.generator_states()}
            total = source.count(taken, clock.offset)
            start, stop = (0, total) if whole else part_of(total, self._rank, self._ranks)
            yield self._local_batch(taken, start, stop, total)._replace(ends_epoch=ends_epoch)

    def _start_epoch(self, epoch: int) -> Iterator[Any]:
        """Return the epoch's items, with the first one read ahead.

        A source that stands at its end may start over once it has been found empty, or may need rewinding.
        """
        for attempt in range(3 if self._source.stateful is not None else 1):
            if attempt == 2:
                self._source.seek(self._source.start)
            items = self._items(epoch, 0)
            self._ahead = list(islice(items, 1))
            if self._ahead:
                return items
        raise InputError(f"The training data gave no batch in epoch {epoch + 1}. Can it be iterated twice?")

    def _resume_epoch(self, clock: Clock) -> Iterator[Any]:
        """Return the rest of the epoch's items, with the first one read ahead.

        A source without a saved position is read again up to the clock's.
        """
        replay = self._source.stateful is None or "source" not in self._saved
        items = self._items(clock.epoch, 0 if replay else clock.offset)
        position = 0
        if replay:
            log.info(f"The training data has no state_dict, so its first {clock.offset:,} samples are read again.")
            for item in items:
                position += self._source.count([item], position)
                if position >= clock.offset:
                    break
        self._ahead = list(islice(items, 1))
        if not self._ahead:
            raise InputError(
                f"The training data now ends before sample {clock.offset + 1:,} of the epoch, where the run stands. "
                "Put the data back, or start a new run."
            )
        if replay and self._saved.get("next") not in (None, _digest(self._ahead[0])):
            log.warning(
                "The training data gave other samples this time, so the run differs from an uninterrupted one. "
                "Give the data a state_dict and a load_state_dict."
            )
        return items

    def _items(self, epoch: int, position: int) -> Iterator[Any]:
        """Yield the source's items, each under its own seed, so that the model's use of the RNGs cannot matter."""
        seed_cpu(address(*self._place, epoch))
        iterator = iter(self._source.data)
        while True:
            seed_cpu(address(*self._place, epoch, position))
            item = next(iterator, _END)
            if item is _END:
                return
            yield item
            position += self._source.count([item], position)

    def _loader_evaluation(
        self, loader: ReadyLoader, batches: Iterator[Batch], limit: int | None, grouped: bool
    ) -> Iterator[LocalBatch]:
        """Yield this rank's part of a ready loader's batches. Unsliced ones go whole to the ranks in turn."""
        seen = 0
        for number, batch in enumerate(batches):
            total = loader.count(batch, seen)
            if self._ranks > 1 and not grouped and loader.can_cut(batch):
                yield self._local_batch([batch], *part_of(total, self._rank, self._ranks), total)
            elif number % self._ranks == self._rank:
                yield LocalBatch(batch, 0, total, total, split=partial(_cut_or_keep, loader, Microbatch(batch, total)))
            else:
                yield LocalBatch(None, 0, 0, total)
            seen += total
            if limit is not None and seen >= limit:
                return

    def _local_batch(self, taken: list[Any], start: int, stop: int, total: int) -> LocalBatch:
        """Make samples `start` to `stop` of what was read into this rank's batch."""
        loader = self._source.loader
        if loader and stop - start < total:
            loader.require_cut(taken[0])
        if start == stop:
            return LocalBatch(None, start, stop, total)
        if loader and stop - start < total:
            return LocalBatch(rows(taken[0], start, stop), start, stop, total)
        if loader:
            return LocalBatch(taken[0], start, stop, total, split=lambda size: loader.require_cut(taken[0]))
        samples = taken[start:stop]
        if declares_rows(self._collate):
            return LocalBatch(self._collate(samples), start, stop, total)
        batch = self._collate(clone(samples))
        return LocalBatch(batch, start, stop, total, split=partial(self._split, batch, samples))

    def _split(self, batch: Batch, samples: list[Any], size: int) -> list[Microbatch] | None:
        with generators_kept():
            return split_collated(self._collate, batch, samples, size)


def _cut_or_keep(loader: ReadyLoader, whole: Microbatch, size: int) -> list[Microbatch] | None:
    """Return None if the batch can be sliced, and otherwise the batch as its only microbatch.

    Evaluation does without microbatches where it must, since the loader's batch size is the user's own choice.
    """
    return None if loader.can_cut(whole.batch) else [whole]


class _Source:
    """The user's object, and whatever in it decides what comes next."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.batched = isinstance(data, DataLoader)
        self.loader = ReadyLoader(data) if self.batched else None
        self._parts = [data]
        if self.batched:
            self._parts += [data.dataset, data.batch_sampler, getattr(data.batch_sampler, "sampler", data.sampler)]
        if any(getattr(part, "num_replicas", 1) > 1 for part in self._parts):
            raise InputError("trainctl splits each batch over the ranks itself. Drop the loader's DistributedSampler.")
        # A loader's workers move copies of its dataset, whose position therefore says nothing.
        candidates = [data]
        if self.batched and isinstance(data.dataset, IterableDataset) and not data.num_workers:
            candidates.append(data.dataset)
        self.stateful = next(filter(_keeps_state, candidates), None)  # the object whose state_dict is the position
        if self.stateful is None and isinstance(data, Iterator) and not isinstance(data, IterableDataset):
            raise InputError(
                f"The data is a {type(data).__name__}, which can be read only once. "
                "Give an IterableDataset whose __iter__ makes it."
            )
        self.start = self._first_position()
        generators = (getattr(part, "generator", None) for part in self._parts if self.stateful is not data)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]

    def count(self, items: list[Any], position: int) -> int:
        """Count the samples in what was read at `position` of the epoch: one batch of a loader, or else samples."""
        return self.loader.count(items[0], position) if self.loader else len(items)

    def position(self) -> dict[str, Any]:
        return {} if self.stateful is None else {"source": copy.deepcopy(self.stateful.state_dict())}

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def seek(self, position: Any, generators: list[torch.Tensor] | None = None) -> None:
        """Move the source to a saved position, and restore its generators' states if they are given."""
        if self.stateful is not None:
            self.stateful.load_state_dict(copy.deepcopy(position))
        for generator, state in zip(self._generators, generators or (), strict=False):
            generator.set_state(state.clone())

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` wherever it exists, by which samplers and Hugging Face's streams reshuffle."""
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _first_position(self) -> Any:
        with suppress(TypeError, KeyError):  # TypeError: it cannot be hashed
            return _start_positions[self.stateful]
        position = self.position().get("source")
        with suppress(TypeError):
            _start_positions[self.stateful] = position
        return position


def _keeps_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def _digest(item: Any, running: int = 0) -> int:
    """Return a checksum of the numbers and text in a sample or a batch."""
    if isinstance(item, Mapping | tuple | list):
        parts = item.values() if isinstance(item, Mapping) else item
        for part in parts:
            running = _digest(part, running)
        return running
    if isinstance(item, torch.Tensor) and item.layout is torch.strided:
        item = item.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(item, np.ndarray | np.generic) and item.dtype != object:
        return zlib.crc32(item.tobytes(), running)
    return zlib.crc32(ascii(item).encode(), running) if isinstance(item, str | int | float) else running
