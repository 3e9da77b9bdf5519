"""Seeding by position: each random number follows from where it is used, never from the numbers before it."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np
import torch


def address(*place: object) -> int:
    """Return a 64-bit seed for a place such as `(seed, "sample", epoch, index)`.

    It is the same in every process and release.
    """
    return int.from_bytes(hashlib.blake2b("/".join(map(str, place)).encode(), digest_size=8).digest(), "little")


def seed_cpu(seed: int) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` would also visit every device, at 20 times the cost."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


@contextmanager
def generators_kept(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global RNG states of torch, NumPy, `random` and `device` on exit."""
    with ExitStack() as restore:
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type == "cuda":
            generator = torch.cuda.default_generators[device.index or 0]
            restore.callback(generator.set_state, generator.get_state())
        elif device is not None and device.type == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


class Draws:
    """The random numbers for one step's batch, the same however the batch is spread over ranks.

    This rank holds samples `start` to `stop` of the step's `total`.

    Attributes:
        epoch: The epoch that the step belongs to, from 0.
    """

    def __init__(
        self,
        place: tuple[object, ...],
        start: int,
        stop: int,
        total: int,
        epoch: int = 0,
        indices: np.ndarray | None = None,
    ) -> None:
        self._place = place
        self.start = start
        self.stop = stop
        self.total = total
        self.epoch = epoch
        self._indices = indices

    @property
    def indices(self) -> np.ndarray | None:
        """The indices of this rank's samples in the training split, or None if that is a stream."""
        return self._indices

    @cached_property
    def shared(self) -> np.random.Generator:
        """A generator for values that are chosen once per step. Every rank gets the same ones."""
        return np.random.default_rng(address(*self._place))

    def uniform(self, *shape: int) -> torch.Tensor:
        """Return uniform values in [0, 1), with a row for each of this rank's samples.

        Args:
            shape: The shape of one sample's values.

        Returns:
            A float32 tensor of shape (stop - start, *shape), on the CPU.
        """
        return torch.from_numpy(self.shared.random((self.total, *shape), dtype=np.float32)[self.start : self.stop])

    def per_sample(self, name: str) -> np.ndarray:
        """Return a value in [0, 1) for each of this rank's samples, which that sample has in every epoch.

        A stream's samples have no index, so theirs follow from the step.

        Args:
            name: What the values are for. Each name gives independent ones.

        Returns:
            A float32 array of shape (stop - start,).
        """
        if self._indices is None:
            return self.named(name).uniform().numpy()
        # SplitMix64, whose n-th output needs none of the others. The first part of a place is the run's seed.
        bits = self._indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        bits += np.uint64(address(self._place[0], "per_sample", name))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return (bits >> np.uint64(40)).astype(np.float32) / 2**24

    def named(self, name: str) -> Draws:
        """Return independent random numbers for `name`, so that adding one user of them does not disturb another."""
        return Draws((*self._place, name), self.start, self.stop, self.total, self.epoch, self._indices)
