"""Datasets whose samples are fetched in large pieces, so that the order and the batch at hand matter to them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np


class StoredInPieces:
    """A dataset that is read quickly only if neighbouring samples are read at about the same time."""

    def shuffled(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `indices`, which may repeat, in a random order that needs few pieces at a time."""
        raise NotImplementedError

    def fetching(self, indices: np.ndarray) -> AbstractContextManager[None]:
        """Return a context inside which these samples are read, and other threads may fetch what they need."""
        raise NotImplementedError


def shuffled(dataset: Any, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return indices into the dataset in a random order: its own, or else any with equal probability."""
    return dataset.shuffled(indices, rng) if isinstance(dataset, StoredInPieces) else rng.permutation(indices)


def fetching(dataset: Any, indices: np.ndarray) -> AbstractContextManager[None]:
    """Return the dataset's `fetching` context, if it has one."""
    return dataset.fetching(indices) if isinstance(dataset, StoredInPieces) else nullcontext()
