"""A split's images and annotations: as a layout lists them, and as they are kept once they have been checked."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.outputs import Origin
from trainctl.data.framed.frame import Size
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Blobs, FolderFiles, Samples


@dataclass
class Listing:
    """What a layout has found of one split, before any image is opened.

    Attributes:
        source: The folder or the file that defines the split.
        root: The data set's folder, relative to which images are named.
        classes: What the data set says of its classes, in its data module's form, or None.
        category_ids: Each class's id, by name, if the split's file has ids.
        images: The path of each annotated image.
        annotations: Each one's annotation, in its data module's form.
        unannotated: The images that are left out because they have no annotation.
        faults: A sentence for each sample that cannot be used.
        warnings: A sentence for each flaw that has been put right.
        remarks: A sentence for each oddity that may well be meant.
    """

    source: Path
    root: Path
    classes: Any = None
    category_ids: dict[str, Any] | None = None
    images: list[str] = field(default_factory=list)
    annotations: list[Any] = field(default_factory=list)
    unannotated: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add(self, image: str, annotation: Any) -> None:
        self.images.append(image)
        self.annotations.append(annotation)


Layout = dict[str, Callable[[], Listing]]
"""By split name, a function that lists the split. Data without splits has only `train`."""


class Checked(NamedTuple):
    """One image's annotation, once it has been found to fit the image and the classes.

    Attributes:
        stored: All that is needed to make the sample's target.
        digest: Changes when the annotation does, and not when its file is moved.
        counts: How many pixels or boxes it has of each class, by index.
        warnings: As in a `Listing`.
        remarks: Likewise.
        image_id: The image's id, if the split's file has ids.
    """

    stored: bytes
    digest: str
    counts: Mapping[int, int]
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()
    image_id: int | str | None = None


class FramedSamples(Samples):
    """The usable samples of a listing. A sample's label is the digest of its annotation."""

    files: FolderFiles

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.source)
        self._root = listing.root
        self.files = FolderFiles(str(listing.root), self.names)
        self.annotations = Blobs()
        self._sizes = Blobs()
        self._counts = Blobs()
        self._image_ids = Blobs()
        self._category_ids = listing.category_ids

    def append(self, image: str, size: Size, checked: Checked) -> None:
        self.add(checked.digest, os.path.relpath(image, self._root))
        self.annotations.append(checked.stored)
        self._sizes.append(np.array(size, np.int64).tobytes())
        self._counts.append(np.array(list(checked.counts.items()), np.int64).tobytes())
        self._image_ids.append(json.dumps(checked.image_id).encode())

    def origin(self, index: int) -> Origin:
        return Origin(self.place(index), json.loads(self._image_ids[index]), self._category_ids)

    def place(self, index: int) -> str:
        return os.path.normpath(self.files[index])

    def size(self, index: int) -> Size:
        """Return the size of a sample's image, when upright."""
        width, height = np.frombuffer(self._sizes[index], np.int64).tolist()
        return width, height

    def class_counts(self, indices: Sequence[int] | np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each class, its pixels or boxes in these samples, and how many of the samples have any."""
        pairs = np.concatenate([self._pairs(index) for index in indices])
        totals = np.bincount(pairs[:, 0], pairs[:, 1], classes).astype(np.int64)
        return totals, np.bincount(pairs[:, 0], minlength=classes)

    def rarest_classes(self, classes: int) -> np.ndarray:
        """Return the class of each sample that the fewest samples have, or `classes` for a sample without any."""
        _, frequency = self.class_counts(range(len(self)), classes)
        present = (sorted(self._pairs(index)[:, 0].tolist()) for index in range(len(self)))
        return np.array([min(indices, key=frequency.__getitem__, default=classes) for indices in present])

    def _pairs(self, index: int) -> np.ndarray:
        return np.frombuffer(self._counts[index], np.int64).reshape(-1, 2)


class RarestClass(Labels):
    """Stands for the labels when samples are held out, so that each class gets into the hold-out if it can."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    def encode(self, samples: Samples) -> np.ndarray:
        assert isinstance(samples, FramedSamples)
        return samples.rarest_classes(len(self.classes or ()))

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        """Classes that are the rarest of only a few samples share a stratum, or each would give one of them up."""
        is_few = np.bincount(encoded)[encoded] < 5
        return np.where(is_few, encoded.max() + 1, encoded)
