"""Turning a batch's indices into a batch: from tensors in memory, in this process, or in workers."""

import copy
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from trainctl.core.batch import Batch, Microbatch, declares_rows
from trainctl.core.draws import address, generators_kept, seed_cpu
from trainctl.loading.ahead import reading_ahead
from trainctl.loading.collation import Collate, split_collated
from trainctl.loading.locality import fetching
from trainctl.loading.prefetch import (
    SHARED_MEMORY,
    Prefetch,
    for_sending,
    free_shared_memory,
    plan_prefetch,
    size_in_bytes,
    stack_in_private_memory,
)
from trainctl.loading.sampler import BatchIndices, LocalBatch
from trainctl.runtime import signals
from trainctl.runtime.device import fits_on
from trainctl.runtime.processes import die_with
from trainctl.utils.errors import TrainctlError
from trainctl.utils.messages import log
from trainctl.utils.tree import clone

_MAX_BATCHES_AHEAD = 31
_MAX_BYTES_AHEAD = 1 << 17
_MEASURED_SAMPLES = 8
_STOP_SECONDS = 10
_MAX_COPIED_ITEMS = 64  # a list of datasets or a table of open files, as opposed to a list of samples


def tensors_of(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Return the tensors of a `TensorDataset` or of a subset of one, unless a subclass reads them its own way."""
    if type(dataset) is Subset:
        tensors = tensors_of(dataset.dataset)
        if not tensors:
            return None
        indices = torch.as_tensor(dataset.indices, dtype=torch.int64)
        return tuple(tensor[indices] for tensor in tensors)
    is_plain = isinstance(dataset, TensorDataset) and type(dataset).__getitem__ is TensorDataset.__getitem__
    return dataset.tensors if is_plain else None


def disposable(dataset: Any) -> Any:
    """Return a shallow copy of the dataset, to read a few samples from.

    A file that the original opened at its first read would be shared by all workers.
    """
    if type(dataset) in (list, dict) and len(dataset) <= _MAX_COPIED_ITEMS:
        if isinstance(dataset, dict):
            return {key: disposable(item) for key, item in dataset.items()}
        return [disposable(item) for item in dataset]
    # One with a finaliser would, when the copy is collected, close what both hold.
    if not isinstance(dataset, Dataset) or not hasattr(dataset, "__dict__") or hasattr(dataset, "__del__"):
        return dataset
    duplicate = copy.copy(dataset)
    vars(duplicate).update({name: disposable(value) for name, value in vars(duplicate).items()})
    return duplicate


class MemoryReader:
    """Takes a batch with one index operation per tensor."""

    def __init__(self, tensors: tuple[torch.Tensor, ...], device: torch.device | None) -> None:
        if device is not None and fits_on(device, sum(tensor.nbytes for tensor in tensors)):
            tensors = tuple(tensor.to(device) for tensor in tensors)
        self._tensors = tensors
        self._sample_bytes = sum(tensor[:1].nbytes for tensor in tensors)
        self._pin = device is not None and device.type == "cuda" and tensors[0].is_cpu

    def read(self, slots: Iterable[BatchIndices]) -> Iterator[LocalBatch]:
        """Yield a batch for each slot. Small ones are taken several at a time, while the CPU has that code cached."""
        slots = iter(slots)
        for first in slots:
            ahead = min(_MAX_BATCHES_AHEAD, _MAX_BYTES_AHEAD // max(1, first.total * self._sample_bytes))
            yield from [self._take(slot) for slot in (first, *islice(slots, ahead))]

    def close(self) -> None:
        pass

    def _take(self, slot: BatchIndices) -> LocalBatch:
        indices = torch.from_numpy(slot.indices).to(self._tensors[0].device, non_blocking=True)
        batch = tuple(tensor.index_select(0, indices) for tensor in self._tensors)
        return _local_batch(slot, tuple(tensor.pin_memory() for tensor in batch) if self._pin else batch)


class Workers(NamedTuple):
    """What a job asks of the loader's workers."""

    number: int = 0
    may_be_fewer: bool = False
    pin: bool = False
    local_ranks: int = 1
    batch_size: int = 1
    """The most samples that this rank reads at once."""


class SampleReader:
    """Reads sample by sample, each with its own seed, so that the number of workers cannot matter."""

    def __init__(self, dataset: Any, collate: Collate, place: tuple[object, ...], workers: Workers) -> None:
        self._batches = _BatchDataset(dataset, collate, place)
        self._dataset = dataset
        self._workers = workers
        self._collate = collate
        self._place = place
        self._sampler = _SlotSampler()
        self._loader: DataLoader[Any] | None = None

    def read(self, slots: Iterable[BatchIndices]) -> Iterator[LocalBatch]:
        """Yield a batch for each slot."""
        results = self._in_workers(slots) if self._workers.number else map(self._in_this_process, slots)
        for loaded in results:
            if isinstance(loaded, TrainctlError):
                raise loaded
            local_batch = _local_batch(loaded.slot, loaded.batch)
            if not declares_rows(self._collate):
                local_batch = local_batch._replace(split=partial(self._split, loaded))
            yield local_batch

    @property
    def workers(self) -> int:
        """The number of worker processes, which may be fewer than were asked for."""
        return self._prefetch[0].workers if self._workers.number else 0

    @cached_property
    def _prefetch(self) -> tuple[Prefetch, bool]:
        """The plan for the workers, and whether an ordinary batch is too large for shared memory."""
        requested = self._workers
        batch_bytes = self._sample_bytes() * self._workers.batch_size
        plan = plan_prefetch(batch_bytes, requested.number, requested.may_be_fewer, requested.local_ranks)
        piped = batch_bytes > plan.most_shared_bytes
        if piped and "train" in self._place:
            log.info(
                f"{SHARED_MEMORY} has {free_shared_memory() / 2**20:,.0f} MiB free, too little for batches of "
                f"{batch_bytes / 2**20:,.0f} MiB, so workers send them through slower pipes. "
                "In Docker, raise --shm-size."
            )
        return plan, piped

    def _sample_bytes(self) -> int:
        """Estimate a sample's size in a batch, with its padding, from a few that are spread over the dataset."""
        count = min(_MEASURED_SAMPLES, self._workers.batch_size, len(self._dataset))
        indices = np.arange(count) * len(self._dataset) // max(1, count)
        batches = _BatchDataset(disposable(self._dataset), self._collate, self._place)
        with generators_kept(), one_thread():
            loaded = batches[BatchIndices(0, 0, indices, 0, count, microbatch_size=count)]
        return size_in_bytes(loaded) // max(1, count)

    def close(self) -> None:
        """End the workers. The next `read` starts new ones, on the dataset as it is then."""
        iterator = getattr(self._loader, "_iterator", None)
        self._loader = None
        if iterator is not None:
            # A worker that was killed while it piped a batch leaves torch's pinning thread waiting for the rest.
            stopping = threading.Thread(target=iterator._shutdown_workers, daemon=True)
            stopping.start()
            stopping.join(None if all(worker.is_alive() for worker in iterator._workers) else _STOP_SECONDS)
            for worker in iterator._workers:  # one that is stuck in a sample has ignored torch's SIGTERM
                worker.kill()

    def _split(self, loaded: "_Loaded", size: int) -> list[Microbatch] | None:
        """Return the batch's microbatches of at most `size` samples, or None if it is stacked.

        For another size than the worker expected, as after running out of memory, the samples are read again.
        """
        if size == loaded.slot.microbatch_size:
            return loaded.parts
        batches = _BatchDataset(disposable(self._dataset), self._collate, self._place)
        with generators_kept(), one_thread():
            reloaded = batches[loaded.slot._replace(microbatch_size=size)]
        if isinstance(reloaded, TrainctlError):
            raise reloaded
        return reloaded.parts

    def _in_this_process(self, slot: BatchIndices) -> "_Loaded | TrainctlError":
        with reading_ahead(self._dataset, slot.indices.tolist(), torch.get_num_threads()), one_thread():
            return self._batches[slot]

    def _in_workers(self, slots: Iterable[BatchIndices]) -> Iterator[Any]:
        self._sampler.slots = slots
        if self._loader is None:
            plan, piped = self._prefetch
            self._loader = DataLoader(
                self._batches,
                batch_size=None,
                sampler=self._sampler,
                collate_fn=partial(for_sending, plan.most_shared_bytes),
                num_workers=plan.workers,
                prefetch_factor=plan.batches_per_worker,
                pin_memory=self._workers.pin,
                persistent_workers=True,
                multiprocessing_context=_start_method(),
                worker_init_fn=partial(_start_worker, os.getpid(), piped),
                generator=torch.Generator(),
            )
        with signals.blocked():
            return iter(self._loader)


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch to one thread, as in a worker. A sum over several threads would round differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Loaded(NamedTuple):
    """What a worker sends."""

    slot: BatchIndices
    batch: Batch
    parts: list[Microbatch] | None = None
    """What `split_collated` gives for the slot's `microbatch_size`."""


class _BatchDataset(Dataset[Any]):
    """A dataset whose index is a slot and whose item is that slot's collated batch."""

    def __init__(self, dataset: Any, collate: Collate, place: tuple[object, ...]) -> None:
        self._dataset = dataset
        self._collate = collate
        self._place = place

    def __getitem__(self, slot: BatchIndices) -> _Loaded | TrainctlError:
        size = slot.microbatch_size
        try:
            with fetching(self._dataset, slot.indices):
                samples = self._read(slot)
            if not samples:
                return _Loaded(slot, None)
            if size is None or declares_rows(self._collate):
                return _Loaded(slot, self._collate(samples))
            batch = self._collate(clone(samples))
            if len(samples) <= size:
                return _Loaded(slot, batch)
            return _Loaded(slot, batch, split_collated(self._collate, batch, samples, size))
        except TrainctlError as error:  # raised in a worker, its message would be buried in a traceback
            return error

    def _read(self, slot: BatchIndices) -> list[Any]:
        samples = []
        for position, index in enumerate(slot.indices.tolist(), start=slot.offset + slot.start):
            seed_cpu(address(*self._place, slot.epoch, position))
            samples.append(self._dataset[index])
        return samples


class _SlotSampler:
    """A sampler whose slots can be replaced, so that persistent workers can be given new ones."""

    slots: Iterable[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.slots)


def _local_batch(slot: BatchIndices, batch: Batch) -> LocalBatch:
    if not len(slot.indices):
        return LocalBatch(None, slot.start, slot.start, slot.total)
    return LocalBatch(batch, slot.start, slot.start + len(slot.indices), slot.total, False, slot.indices)


def _start_method() -> str | None:
    """Return how to start workers, which on Linux is `fork` unless the user chose `spawn`.

    Python 3.14's default would have each worker import torch again and unpickle a copy of the data.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and chosen in (None, "forkserver") else chosen


def _start_worker(parent: int, piped: bool, worker: int) -> None:
    if piped:
        stack_in_private_memory()
    signals.ignore()
    die_with(parent)
