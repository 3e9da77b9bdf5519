"""Samples of which several share an image, as the questions or the captions of one photo do."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from trainctl.data.image.input import ImageInput
from trainctl.data.io.file_hashes import hash_files
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.labelled.samples import Coded, FolderFiles, RawLabel, Samples
from trainctl.utils.errors import InputError

_MAX_LISTED = 10  # absent files in a message


class AnnotatedSamples(Samples):
    """Samples that each have an image and a text. An image's file is looked at once, however many share it.

    Args:
        samples: The samples, with their files.

    Attributes:
        identifiers: What a published set calls each sample. Empty for a table.
        tags: A further text for each sample, whose meaning is the data module's. Empty for a table.
    """

    def __init__(self, samples: Samples) -> None:
        vars(self).update(vars(samples))
        self.identifiers: list[int] | list[str] = []
        self.tags: Coded[str] = Coded()

    @cached_property
    def image_hashes(self) -> np.ndarray:
        """A hash of each sample's image file, of shape (samples,)."""
        if not isinstance(self.files, FolderFiles):
            return super()._file_hashes()
        paths: Coded[str] = Coded()
        for path in self.files.paths():
            paths.append(path)
        return hash_files(list(paths.values), str(self.source))[paths.codes]

    def text(self, index: int) -> str:
        """Return a sample's text."""
        assert self.texts is not None
        return self.texts[index]

    def _file_hashes(self) -> np.ndarray:
        return self.image_hashes


class SharedImageInput(ImageInput):
    """An image that several samples may share, and that is decoded once in the search for damage."""

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        assert isinstance(samples, AnnotatedSamples)
        hashes = samples.image_hashes
        _, first_positions = np.unique(hashes[indices], return_index=True)
        first_samples = indices[np.sort(first_positions)]
        faults = {hashes[index]: line for index, line in super().find_damaged(samples, first_samples)}
        affected = indices if self.skips_damaged else first_samples
        return ((index, faults[hashes[index]]) for index in affected.tolist() if hashes[index] in faults)


class SplitBuilder:
    """A builder of one split of a published set, which checks that each image file exists.

    Args:
        source: The file that lists the samples.
        folder: The folder that the images' paths start from.
        skips_absent: Whether absent images are left to `skip_damaged`, instead of refused.
    """

    def __init__(self, source: Path, folder: Path, skips_absent: bool) -> None:
        self._samples = Samples(source)
        self._samples.only_for_training = True
        self._paths = ImagePaths(source, folder)
        self._skips_absent = skips_absent
        self._names: dict[str, str] = {}  # as listed, and as the file system spells them
        self._absent: list[str] = []

    def add(self, label: RawLabel, image: str, text: str, row: int, group: str = "") -> None:
        """Add the sample that is at `row` of the source, counted from 1."""
        if image not in self._names:
            spelling = self._paths.spelling(image)
            self._names[image] = spelling or image
            if spelling is None:
                self._absent.append(f"row {row}: {image[:200]}")
        self._samples.add(label, self._names[image], text, row)
        if group:
            self._samples.groups.append(group)

    def finish(self) -> AnnotatedSamples:
        """Refuse absent images and an empty split, and return the samples."""
        samples = self._samples
        absent = self._absent
        if not len(samples):
            raise InputError(f"{samples.source} gives no samples.")
        all_absent = len(absent) == len(self._names)
        if all_absent or (absent and not self._skips_absent):
            lines = "".join(f"\n  {line}" for line in absent[:_MAX_LISTED])
            if len(absent) > _MAX_LISTED:
                lines += "\n  ..."
            advice = "Unpack them there." if all_absent else "Add them, or leave them out with data.skip_damaged=true."
            raise InputError(
                f"{len(absent):,} of the {len(self._names):,} images that {samples.source} lists are not in "
                f"{self._paths.folder}:{lines}\n{advice}"
            )
        samples.files = FolderFiles(self._paths.folder, samples.names)
        return AnnotatedSamples(samples)
