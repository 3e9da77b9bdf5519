"""A data module's splits as the engine reads them."""

import math
from collections.abc import Callable, Generator, Iterator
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
from trainctl.loading.readers import MemoryReader, SampleReader, Workers, disposable, tensors_of
from trainctl.loading.sampler import BatchIndices, LocalBatch, evaluation_slots, training_slots
from trainctl.loading.streams import Stream, is_stream, size_of
from trainctl.runtime.device import cores
from trainctl.utils.errors import InputError

Reader = MemoryReader | SampleReader | Stream


class DataLoaders:
    def __init__(self, data: DataModule, settings: Settings, strategy: Strategy) -> None:
        self._data, self._settings, self._strategy = data, settings, strategy
        self._readers: dict[str, Reader] = {}
        self._overfit = settings.debug.overfit_batches

    def splits(self, kind: str) -> list[str]:
        """The names of the `val` or `test` splits that have something to score."""
        if self._overfit:
            return ["val"] if kind == "val" else []
        return [name for name in self._data.datasets if name.startswith(kind) and self.samples(name) != 0]

    def samples(self, split: str) -> int | None:
        """How many of the split are used, after the limits under `debug`. None for a stream that cannot say."""
        settings = self._settings
        size = size_of(self._dataset(split))
        if split == "train" and (own := self._own_order(0)) is not None:
            if is_stream(self._dataset(split)):
                raise InputError("A data module's order() needs a dataset with indices, not a stream.")
            size = len(own)
        kind = "train" if split == "train" or self._overfit else "val" if split.startswith("val") else "test"
        limit = self._overfit or getattr(settings.debug, f"limit_{kind}_batches")
        batch = self._batch_size() if kind == "train" else settings.eval_batch_size or settings.batch_size
        if isinstance(limit, float):
            if size is None:
                raise InputError(f"'debug.limit_{kind}_batches' must be a count, since the data has no length.")
            limit = max(1, int(limit * math.ceil(size / batch)))
        return size if limit is None else limit * batch if size is None else min(size, limit * batch)

    def clock(self, has_batchnorm: bool) -> Clock:
        settings, size, batch = self._settings, self.samples("train"), self._batch_size()
        if size == 0:
            raise InputError("The training split is empty.")
        drop, sizes = settings.loader.drop_last, settings.batch_sizes()
        largest = max([batch, *(size for _, size in sizes)])
        if drop is True and size is not None and size < largest:
            raise InputError(f"'loader.drop_last' leaves nothing: there are {size} training samples for {largest}.")
        # BatchNorm cannot take statistics from one sample, and which one is left over differs by epoch.
        lone = drop == "auto" and has_batchnorm and size != 1
        return Clock(settings.max_duration, batch, size, largest if drop is True else min(batch, 1 + lone), sizes)

    def training(
        self, clock: Clock, microbatch_size: Callable[[int], int | None] = lambda total: None, whole: bool = False
    ) -> Generator[LocalBatch, None, None]:
        """Yield this rank's share of each training batch, without end.

        Args:
            clock: Where the run stands. The caller advances it after each share.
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
            slots = training_slots(clock, self._order, rank, ranks, one_epoch=refreshes)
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
        """Yield this rank's shares of a split. Every rank gets equally many.

        Args:
            split: Its name.
            batches: The most batches to read.
            microbatch_size: What the shares will be split by, for the workers to prepare.
            grouped: Whether each share must be a run of `batch_size` samples, whatever the ranks and `eval_batch_size`.
            only: The indices of the samples to take, if not all. Not for a stream.
        """
        settings, strategy, reader = self._settings, self._strategy, self._reader(split)
        per_rank = settings.eval_batch_size or math.ceil(settings.batch_size / strategy.size)
        samples = self.samples(split)
        if batches is not None:
            samples = min(samples or math.inf, batches * per_rank * strategy.size)  # type: ignore[assignment]
        if grouped:
            per_rank = settings.batch_size
        if isinstance(reader, Stream):
            return reader.evaluation(per_rank, samples, grouped)
        assert samples is not None
        # A limited split is sampled evenly, since its first samples may all be of one class.
        spread = 1 if self._overfit else len(self._dataset(split)) / samples
        indices = (np.arange(samples) * spread).astype(np.int64)
        if only is not None:
            indices = indices[np.isin(indices, only)]
        slots = [
            slot._replace(indices=indices[slot.indices], microbatch_size=microbatch_size)
            for slot in evaluation_slots(len(indices), per_rank, strategy.rank, strategy.size, grouped)
        ]
        return reader.read(slots)

    def example(self, split: str, size: int = 2) -> LocalBatch:
        """The split's first samples, the same on every rank. A ready loader's batch that cannot be cut stays whole."""
        reader = self._open(split, workers=0, resident=False)
        if isinstance(reader, Stream):
            shares = list(reader.first(size, size, shrink=True))
        else:
            size = min(size, len(self._dataset(split)))
            shares = list(reader.read([_trial_slot(np.arange(size))] if size else []))
        if not shares:
            raise InputError(f"The {split} split is empty.")
        return shares[0]

    def mixed_batches(self, split: str, size: int, count: int) -> Generator[LocalBatch, None, None]:
        """Up to `count` batches, the same on every rank. They are drawn from all of the split, which may be sorted."""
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
        yield from reader.read(_trial_slot(indices[at : at + size], at) for at in range(0, size * count, size))

    def sample(self, count: int, batch_size: int = 64) -> Iterator[Batch]:
        """Up to `count` training samples, the same on every rank: evenly spaced ones, or a stream's first."""
        reader = self._open("train", workers=0, resident=False)
        if isinstance(reader, Stream):
            shares = reader.first(count, batch_size)
        else:
            size = len(self._dataset("train"))
            slots = evaluation_slots(count := min(count, size), batch_size, 0, 1)
            shares = reader.read([slot._replace(indices=slot.indices * size // count) for slot in slots])
        return (share.batch for share in shares if share.batch is not None)

    def workers(self) -> int:
        asked = self._settings.loader.num_workers
        if asked != "auto":
            return asked
        own = cores() // self._strategy.local_size
        return min(8, own // 4 if self._strategy.device.type == "cpu" else max(0, own - 1))

    def reading(self) -> tuple[str, int]:
        """How the training split is read, and by how many workers."""
        reader, dataset = self._reader("train"), self._dataset("train")
        if isinstance(reader, Stream):
            return ("dataloader", dataset.num_workers) if isinstance(dataset, DataLoader) else ("stream", 0)
        return ("memory", 0) if isinstance(reader, MemoryReader) else ("samples", reader.workers)

    def state_dict(self) -> dict[str, Any]:
        reader = self._reader("train")
        return reader.state_dict() if isinstance(reader, Stream) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(reader := self._reader("train"), Stream):
            reader.load_state_dict(state)

    def close(self) -> None:
        for reader in self._readers.values():
            if not isinstance(reader, Stream):
                reader.close()

    def _dataset(self, split: str) -> Any:
        return self._data.datasets["train" if self._overfit else split]

    def _batch_size(self) -> int:
        train = self._data.datasets.get("train")
        return (train.batch_size if isinstance(train, DataLoader) else None) or self._settings.batch_size

    def _reader(self, split: str) -> Reader:
        if split not in self._readers:
            self._readers[split] = self._open(split, self.workers(), resident=True)
        return self._readers[split]

    def _open(self, split: str, workers: int, resident: bool) -> Reader:
        dataset, strategy, collate = self._dataset(split), self._strategy, self._data.collate
        place = (self._settings.seed, "sample", split)
        if is_stream(dataset):
            return Stream(dataset, collate, place, strategy.rank, strategy.size)
        stacks = self._data.collate_only_stacks or not overriding([self._data], DataModule, "collate")
        if stacks and (tensors := tensors_of(dataset)):
            return MemoryReader(tensors, strategy.device if resident else None)
        dataset = dataset if resident else disposable(dataset)
        return SampleReader(dataset, collate, place, self._workers_for(split, workers))

    def _workers_for(self, split: str, count: int) -> Workers:
        settings, strategy = self._settings, self._strategy
        largest = max([settings.batch_size, *(size for _, size in settings.batch_sizes())])
        batch_size = (split != "train" and settings.eval_batch_size) or math.ceil(largest / strategy.size)
        pin = strategy.device.type == "cuda" and settings.loader.pin_memory is not False
        return Workers(count, settings.loader.num_workers == "auto", pin, strategy.local_size, batch_size)

    def _refresh(self, epoch: int) -> None:
        self._readers.pop("train").close()  # type: ignore[union-attr]
        before = len(self._dataset("train"))
        seed_cpu(address(self._settings.seed, "refresh", epoch))
        self._data.refresh(epoch)
        if (after := len(self._dataset("train"))) != before:
            raise InputError(f"refresh({epoch}) changed the training set from {before} samples to {after}.")

    def _refresh_stream(self, epoch: int) -> Any:
        seed_cpu(address(self._settings.seed, "refresh", epoch))
        self._data.refresh(epoch)
        return self._dataset("train")

    def _own_order(self, epoch: int) -> np.ndarray | None:
        order = self._data.order(epoch, self._rng(epoch))
        return None if order is None else np.asarray(order, dtype=np.int64)

    def _order(self, epoch: int) -> np.ndarray:
        size = len(self._dataset("train"))
        if self._overfit:
            return np.arange(size)
        if (own := self._own_order(epoch)) is None:
            return self._rng(epoch).permutation(size) if self._settings.loader.shuffle else np.arange(size)
        if len(own) < (wanted := self.samples("train") or 0):
            raise InputError(f"order({epoch}) gave {len(own)} indices, but the first epoch had {wanted}.")
        return own

    def _rng(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng(address(self._settings.seed, "order", epoch))


def _trial_slot(indices: np.ndarray, offset: int = 0) -> BatchIndices:
    """A slot with a microbatch size is collated from copies, so a trial leaves samples in memory as they are."""
    return BatchIndices(0, offset, indices, 0, len(indices), microbatch_size=len(indices))
