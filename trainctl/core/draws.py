"""Addressed randomness: every draw follows from where it is used, never from what was drawn before."""

from __future__ import annotations

import hashlib
import random
from functools import cached_property

import numpy as np
import torch


def address(*place: object) -> int:
    """A 64-bit seed for a place, such as `(seed, "sample", epoch, index)`. The same in every process and release."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, place)).encode(), digest_size=8).digest(), "little")


def seed_cpu(seed: int) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` would also visit every device, at 20 times the cost."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


class Draws:
    """The random numbers for one step's batch, the same however the batch is spread over ranks.

    This rank holds samples `start` to `stop` of the step's `total`.
    """

    def __init__(self, place: tuple[object, ...], start: int, stop: int, total: int) -> None:
        self._place, self.start, self.stop, self.total = place, start, stop, total

    @cached_property
    def shared(self) -> np.random.Generator:
        """For what is drawn once per step. Every rank gets the same values."""
        return np.random.default_rng(address(*self._place))

    def uniform(self, *shape: int) -> torch.Tensor:
        """Values in [0, 1) on the CPU, with a row for each of this rank's samples: `(stop - start, *shape)`."""
        return torch.from_numpy(self.shared.random((self.total, *shape), dtype=np.float32)[self.start : self.stop])

    def named(self, name: str) -> Draws:
        """An independent set, so that adding one user of randomness does not disturb another."""
        return Draws((*self._place, name), self.start, self.stop, self.total)
