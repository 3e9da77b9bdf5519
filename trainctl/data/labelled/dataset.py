"""One split of a folder or a table, as the dataset that the engine reads."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.labelled.inputs import FieldReader
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples
from trainctl.loading.ahead import ReadsAhead


class LabelledDataset(Dataset[tuple[dict[str, Any], Any]], ReadsAhead):
    """Some of a source's samples. An item is a dict with each input field, and a target."""

    readers: dict[str, FieldReader]
    """By field. The data module sets them once it knows the preprocessing."""

    def __init__(self, samples: Samples, labels: Labels) -> None:
        self.samples = samples
        self.labels = labels
        self.indices = np.arange(len(samples))
        self.encoded = labels.encode(samples)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        index = int(self.indices[position])
        inputs = {name: read(index) for name, read in self.readers.items()}
        return inputs, self.labels.target(self.encoded[position])

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        return self._reading_ahead(self.indices[list(indices)].tolist(), threads)

    def input_hashes(self) -> np.ndarray:
        """Return a hash of each sample's input."""
        return self.samples.input_hashes[self.indices]

    def fingerprint(self, name: str) -> str:
        """Return a digest of the inputs and labels, as the split `name`."""
        return split_fingerprint(name, self.samples.hashes[self.indices])

    def only(self, kept: np.ndarray) -> Self:
        """Return the samples for which `kept` is true."""
        part = copy.copy(self)
        part.indices = self.indices[kept]
        part.encoded = self.encoded[kept]
        return part

    @contextmanager
    def _reading_ahead(self, indices: list[int], threads: int) -> Iterator[None]:
        with ExitStack() as stack:
            for reader in self.readers.values():
                stack.enter_context(reader.reading_ahead(indices, threads))
            yield
