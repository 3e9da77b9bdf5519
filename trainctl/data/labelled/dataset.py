"""One split of a folder or a table, as the dataset that the engine reads."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from trainctl.data.image.decode import UnreadableImage
from trainctl.data.image.reader import ImageReader
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples
from trainctl.data.preprocess import Preprocessor, Sample
from trainctl.loading.ahead import ReadsAhead

SKIP_ADVICE = "Mend or remove them, or set data.skip_damaged=true to leave them out."


class LabelledDataset(Dataset[tuple[Sample, Any]], ReadsAhead):
    preprocessor: Preprocessor
    read_image: ImageReader | None = None

    def __init__(self, samples: Samples, labels: Labels) -> None:
        self.samples, self.labels = samples, labels
        self.indices, self.encoded = np.arange(len(samples)), labels.encode(samples)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[Sample, Any]:
        index, samples, sample = int(self.indices[position]), self.samples, Sample()
        if self.read_image is not None:
            try:
                sample["image"] = self.read_image(index)
            except UnreadableImage as error:
                name = samples.place(index) if error.name == "given" else error.name
                advice = f"{error.reason}.\n`trainctl check` lists all such files. {SKIP_ADVICE[:-1]}"
                raise UnreadableImage(name, advice) from None
        if samples.texts is not None:
            sample["text"] = self.preprocessor.tokens(samples.texts[index])
        return sample, self.labels.target(self.encoded[position])

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        if self.read_image is None:
            return nullcontext()
        return self.read_image.reading_ahead(self.indices[list(indices)].tolist(), threads)

    def input_hashes(self) -> np.ndarray:
        return self.samples.input_hashes[self.indices]

    def fingerprint(self, name: str) -> str:
        return split_fingerprint(name, self.samples.hashes[self.indices])

    def only(self, kept: np.ndarray) -> "LabelledDataset":
        part = copy.copy(self)
        part.indices, part.encoded = self.indices[kept], self.encoded[kept]
        return part
