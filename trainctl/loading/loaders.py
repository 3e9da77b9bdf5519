"""A data module's splits as the engine reads them."""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from trainctl.core.batch import Batch, declares_rows
from trainctl.core.clock import Clock
from trainctl.core.data import DataModule
from trainctl.core.draws import address, seed_cpu
from trainctl.core.hooks import overriding
from trainctl.core.settings import Settings
from trainctl.distributed.strategy import Strategy
from trainctl.loading.locality import shuffled
from trainctl.loading.orders import balanced_indices, repeated_order
from trainctl.loading.readers import MemoryReader, SampleReader, Workers, disposable, tensors_of
from trainctl.loading.sampler import BatchIndices, LocalBatch, evaluation_indices, training_indices
from trainctl.loading.streams import Stream, is_stream, size_of
from trainctl.runtime.device import cores
from trainctl.utils.errors import InputError

Reader = MemoryReader | SampleReader | Stream


class DataLoaders:
    """Reads a data module's splits in batches, with a reader for each that suits its dataset."""

    def __init__(self, data: DataModule, settings: Settings, strategy: Strategy) -> None:
        self._data = data
        self._settings = settings
        self._strategy = strategy
        self._readers: dict[str, Reader] = {}
        self._overfit = settings.debug.overfit_batches

    def splits(self, kind: str) -> list[str]:
        """Return the names of the `val` or `test` splits that have samples to evaluate."""
        if self._overfit:
            return ["val"] if kind == "val" else []
        return [name for name in self._data.datasets if name.startswith(kind) and self.samples(name) != 0]

    def samples(self, split: str) -> int | None:
        """Return how many of a split's samples are used, after the `debug` limits. None if that is unknown."""
        settings = self._settings
        size = size_of(self._dataset(split))
        custom_order = self._custom_order(0) if self._trains_on(split) else None
        if custom_order is not None:
            if is_stream(self._dataset(split)):
                raise InputError("A data module's order() needs a dataset with indices, not a stream.")
            size = len(custom_order)

        if split == "train" or self._overfit:
            kind = "train"
            batch_size = self._batch_size()
        else:
            kind = "val" if split.startswith("val") else "test"
            batch_size = settings.eval_batch_size or settings.batch_size
        limit = self._overfit or getattr(settings.debug, f"limit_{kind}_batches")
        if limit is None:
            return size
        if isinstance(limit, float):
            if size is None:
                raise InputError(f"'debug.limit_{kind}_batches' must be a count, since the data has no length.")
            limit = max(1, int(limit * math.ceil(size / batch_size)))
        return limit * batch_size if size is None else min(size, limit * batch_size)

    def is_stream(self, split: str) -> bool:
        """Return whether a split's samples have no indices."""
        return is_stream(self._dataset(split))

    def clock(self, has_batchnorm: bool) -> Clock:
        """Return a new clock for the training split, which knows what is dropped at the end of an epoch."""
        settings = self._settings
        size = self.samples("train")
        batch_size = self._batch_size()
        if size == 0:
            raise InputError("The training split is empty.")
        if settings.loader.resamples:
            self._require_resampling(settings.loader.resamples)
        drop_last = settings.loader.drop_last
        batch_schedule = settings.batch_sizes()
        largest = max([batch_size, *(scheduled for _, scheduled in batch_schedule)])
        least_batch = 1
        if drop_last is True:
            if size is not None and size < largest:
                raise InputError(f"'loader.drop_last' leaves nothing: there are {size} training samples for {largest}.")
            least_batch = largest
        elif drop_last == "auto" and has_batchnorm and size != 1:
            # BatchNorm cannot take statistics from one sample, and which one is left over differs by epoch.
            least_batch = min(batch_size, 2)
        return Clock(settings.max_duration, batch_size, size, least_batch, batch_schedule)

    def training(
        self, clock: Clock, microbatch_size: Callable[[int], int | None] = lambda total: None, whole: bool = False
    ) -> Generator[LocalBatch, None, None]:
        """Yield this rank's part of each training batch, without end.

        Args:
            clock: Where the run stands. The caller advances it after each batch.
            microbatch_size: What a step of that many samples will be split by, for the workers to prepare.
            whole: Whether every rank gets all of each batch.
        """
        reader = self._reader("train")
        rank, ranks = (0, 1) if whole else (self._strategy.rank, self._strategy.size)
        if isinstance(reader, Stream):
            yield from reader.training(clock, self._refresh_stream, whole)
        refreshes = bool(overriding([self._data], DataModule, "refresh"))
        while True:
            if refreshes:
                self._refresh(clock.epoch)
            slots = training_indices(clock, self._order, rank, ranks, refreshes, self._settings.loader.repeats)
            if not declares_rows(self._data.collate):
                slots = (slot._replace(microbatch_size=microbatch_size(slot.total)) for slot in slots)
            yield from self._reader("train").read(slots)  # type: ignore[union-attr]

    def evaluation(
        self,
        split: str,
        batches: int | None = None,
        microbatch_size: int | None = None,
        grouped: bool = False,
        only: np.ndarray | None = None,
    ) -> Iterator[LocalBatch]:
        """Yield this rank's batches of a split. Every rank gets equally many.

        Args:
            split: Its name.
            batches: The most batches to read.
            microbatch_size: What the batches will be split by, for the workers to prepare.
            grouped: Whether each batch must be a run of `batch_size` samples, whatever the ranks and `eval_batch_size`.
            only: The indices of the samples to take, if not all. Not for a stream.
        """
        settings = self._settings
        strategy = self._strategy
        reader = self._reader(split)
        per_rank = settings.eval_batch_size or math.ceil(settings.batch_size / strategy.size)
        samples = self.samples(split)
        if batches is not None:
            samples = min(samples or math.inf, batches * per_rank * strategy.size)  # type: ignore[assignment]
        if grouped:
            per_rank = settings.batch_size
        if isinstance(reader, Stream):
            return reader.evaluation(per_rank, samples, grouped)
        indices = self._evaluated_indices(split, samples or 0)
        if only is not None:
            indices = indices[np.isin(indices, only)]
        return self.read(split, indices, per_rank, microbatch_size, grouped)

    def read(
        self, split: str, indices: np.ndarray, per_rank: int, microbatch_size: int | None, grouped: bool = False
    ) -> Iterator[LocalBatch]:
        """Yield this rank's batches of some samples of a split that is no stream, as `evaluation` does."""
        strategy = self._strategy
        slots = [
            slot._replace(indices=indices[slot.indices], microbatch_size=microbatch_size)
            for slot in evaluation_indices(len(indices), per_rank, strategy.rank, strategy.size, grouped)
        ]
        return self._reader(split).read(slots)  # type: ignore[union-attr]

    def used_indices(self, split: str, clock: Clock) -> np.ndarray:
        """Return the indices of the samples that a run reads of a split, from its start to the end of `clock`."""
        if not self._trains_on(split):
            return self._evaluated_indices(split, self.samples(split) or 0)
        clock = copy.copy(clock)
        while not clock.finished and not clock.epoch:
            clock.advance(clock.next_batch())
        if self._overfit or (clock.finished and clock.epoch == 1 and not clock.offset):
            return self._order(0)[: self.samples(split)]
        return np.arange(len(self._dataset(split))) if clock.epoch else self._order(0)[: clock.offset]

    def example(self, split: str, size: int = 2) -> LocalBatch:
        """Return the split's first samples, the same on every rank.

        A ready loader's batch that cannot be sliced stays whole.
        """
        reader = self._open(split, workers=0, resident=False)
        if isinstance(reader, Stream):
            local_batches = list(reader.first(size, size, shrink=True))
        else:
            size = min(size, len(self._dataset(split)))
            local_batches = list(reader.read([_trial_slot(np.arange(size))] if size else []))
        if not local_batches:
            raise InputError(f"The {split} split is empty.")
        return local_batches[0]

    def mixed_batches(self, split: str, size: int, count: int) -> Generator[LocalBatch, None, None]:
        """Yield up to `count` batches of `size`, the same on every rank.

        They are sampled from all of the split, which may be sorted.
        """
        reader = self._open(split, workers=0, resident=False)
        if isinstance(reader, Stream):
            yield from reader.first(size * count, size, shrink=True)
            return
        available = len(self._dataset(split))
        size = min(size, available)
        rng = np.random.default_rng(address("mixed batches"))
        # A small split is gone through several times, so that each sample meets others.
        rounds = math.ceil(size * count / available)
        indices = np.concatenate([rng.choice(available, min(available, size * count), False) for _ in range(rounds)])
        offsets = range(0, size * count, size)
        yield from reader.read(_trial_slot(indices[offset : offset + size], offset) for offset in offsets)

    def sample(self, count: int, batch_size: int = 64) -> Iterator[Batch]:
        """Yield batches of up to `count` training samples in all, the same on every rank.

        They are evenly spaced, or are a stream's first.
        """
        reader = self._open("train", workers=0, resident=False)
        if isinstance(reader, Stream):
            local_batches = reader.first(count, batch_size)
        else:
            size = len(self._dataset("train"))
            count = min(count, size)
            slots = evaluation_indices(count, batch_size, 0, 1)
            local_batches = reader.read([slot._replace(indices=slot.indices * size // count) for slot in slots])
        return (local_batch.batch for local_batch in local_batches if local_batch.batch is not None)

    def workers(self) -> int:
        """Return the number of worker processes that this rank asks for."""
        num_workers = self._settings.loader.num_workers
        if num_workers != "auto":
            return num_workers
        cores_per_rank = cores() // self._strategy.local_size
        return min(8, cores_per_rank // 4 if self._strategy.device.type == "cpu" else max(0, cores_per_rank - 1))

    def reading(self) -> tuple[str, int]:
        """Return how the training split is read, and by how many workers."""
        reader = self._reader("train")
        dataset = self._dataset("train")
        if isinstance(reader, Stream):
            return ("dataloader", dataset.num_workers) if isinstance(dataset, DataLoader) else ("stream", 0)
        return ("memory", 0) if isinstance(reader, MemoryReader) else ("samples", reader.workers)

    def state_dict(self) -> dict[str, Any]:
        reader = self._reader("train")
        return reader.state_dict() if isinstance(reader, Stream) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        reader = self._reader("train")
        if isinstance(reader, Stream):
            reader.load_state_dict(state)

    def close(self) -> None:
        for reader in self._readers.values():
            if not isinstance(reader, Stream):
                reader.close()

    def _trains_on(self, split: str) -> bool:
        return split == "train" and not self._data.evaluates_train

    def _dataset(self, split: str) -> Any:
        return self._data.datasets["train" if self._overfit else split]

    def _evaluated_indices(self, split: str, samples: int) -> np.ndarray:
        """A limited split is sampled evenly, since its first samples may all be of one class."""
        spread = 1 if self._overfit else len(self._dataset(split)) / samples
        return (np.arange(samples) * spread).astype(np.int64)

    def _batch_size(self) -> int:
        train = self._data.datasets.get("train")
        return (train.batch_size if isinstance(train, DataLoader) else None) or self._settings.batch_size

    def _reader(self, split: str) -> Reader:
        if split not in self._readers:
            self._readers[split] = self._open(split, self.workers(), resident=True)
        return self._readers[split]

    def _open(self, split: str, workers: int, resident: bool) -> Reader:
        """Make a reader for a split. One that is not `resident` is for a brief look, and keeps no resources."""
        dataset = self._dataset(split)
        strategy = self._strategy
        collate = self._data.collate
        place = (self._settings.seed, "sample", split)
        if is_stream(dataset):
            return Stream(dataset, collate, place, strategy.rank, strategy.size)
        stacks = self._data.collate_only_stacks or not overriding([self._data], DataModule, "collate")
        tensors = tensors_of(dataset) if stacks else None
        if tensors:
            return MemoryReader(tensors, strategy.device if resident else None)
        dataset = dataset if resident else disposable(dataset)
        return SampleReader(dataset, collate, place, self._workers_for(split, workers))

    def _workers_for(self, split: str, count: int) -> Workers:
        settings = self._settings
        strategy = self._strategy
        largest = max([settings.batch_size, *(size for _, size in settings.batch_sizes())])
        batch_size = math.ceil(largest / strategy.size)
        if split != "train" and settings.eval_batch_size:
            batch_size = settings.eval_batch_size
        pin = strategy.device.type == "cuda" and settings.loader.pin_memory is not False
        return Workers(count, settings.loader.num_workers == "auto", pin, strategy.local_size, batch_size)

    def _refresh(self, epoch: int) -> None:
        self._readers.pop("train").close()  # type: ignore[union-attr]
        before = len(self._dataset("train"))
        seed_cpu(address(self._settings.seed, "refresh", epoch))
        self._data.refresh(epoch)
        vars(self).pop("_classes", None)
        after = len(self._dataset("train"))
        if after != before:
            raise InputError(f"refresh({epoch}) changed the training set from {before} samples to {after}.")

    def _refresh_stream(self, epoch: int) -> Any:
        seed_cpu(address(self._settings.seed, "refresh", epoch))
        self._data.refresh(epoch)
        return self._dataset("train")

    def _custom_order(self, epoch: int) -> np.ndarray | None:
        order = self._data.order(epoch, self._rng(epoch))
        return None if order is None else np.asarray(order, dtype=np.int64)

    def _order(self, epoch: int) -> np.ndarray:
        size = len(self._dataset("train"))
        if self._overfit:
            return np.arange(size)
        loader = self._settings.loader
        order = self._custom_order(epoch)
        if order is None:
            rng = self._rng(epoch)
            indices = balanced_indices(self._classes, rng) if loader.balance_classes else np.arange(size)
            order = shuffled(self._dataset("train"), indices, rng) if loader.shuffle else indices
        elif len(order) < (epoch_size := self.samples("train") or 0):
            raise InputError(f"order({epoch}) gave {len(order)} indices, but the first epoch had {epoch_size}.")
        return repeated_order(order, loader.repeats) if loader.repeats > 1 else order

    @cached_property
    def _classes(self) -> np.ndarray:
        classes = self._data.training_classes()
        if classes is None or len(classes) != len(self._dataset("train")) or not (np.asarray(classes) >= 0).any():
            raise InputError(
                f"'loader.balance_classes' needs a class for each training sample, which {type(self._data).__name__} "
                "does not have here. A data module of your own gives them in training_classes()."
            )
        return np.asarray(classes)

    def _require_resampling(self, key: str) -> None:
        """Raise `InputError` unless the training samples can be drawn as the config key `key` asks."""
        if self.is_stream("train"):
            raise InputError(f"'{key}' needs a dataset with indices, not a stream.")
        order = self._custom_order(0)
        if order is not None and (self._settings.loader.balance_classes or (np.diff(order) == 1).all()):
            raise InputError(f"'{key}' cannot be used with {type(self._data).__name__}, which sets its own order.")
        self._order(0)

    def _rng(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng(address(self._settings.seed, "order", epoch))


def _trial_slot(indices: np.ndarray, offset: int = 0) -> BatchIndices:
    """Return a slot whose samples are collated from copies, so that a trial cannot change samples in memory.

    A slot that has a microbatch size is collated in that way.
    """
    return BatchIndices(0, offset, indices, 0, len(indices), microbatch_size=len(indices))
