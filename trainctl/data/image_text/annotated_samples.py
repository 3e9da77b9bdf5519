"""Samples of which several share an image, as the questions or the captions of one photo do."""

from collections.abc import Iterator, Sequence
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
    """

    def __init__(self, samples: Samples) -> None:
        vars(self).update(vars(samples))
        self.identifiers: list[int] | list[str] = []

    @cached_property
    def image_hashes(self) -> np.ndarray:
        """A hash of each sample's image file, of shape (samples,)."""
        if not isinstance(self.files, FolderFiles):
            return super()._file_hashes()
        paths: Coded[str] = Coded()
        paths.extend(self.files.paths())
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


def published_samples(
    source: Path,
    folder: Path,
    rows: Sequence[int],
    images: Sequence[str],
    texts: Sequence[str],
    labels: Sequence[RawLabel],
    skips_absent: bool,
) -> AnnotatedSamples:
    """Return one split of a published set, after checking that each image file exists.

    Args:
        source: The file that lists the samples.
        folder: The folder that the images' paths start from.
        rows: Where each sample is in `source`, counted from 1.
        images: Each sample's image.
        texts: Each sample's text.
        labels: Each sample's label.
        skips_absent: Whether absent images are left to `skip_damaged`, instead of refused.
    """
    if not rows:
        raise InputError(f"{source} gives no samples.")
    paths = ImagePaths(source, folder)
    spellings = {image: paths.spelling(image) for image in dict.fromkeys(images)}
    absent = [image for image, spelling in spellings.items() if spelling is None]
    all_absent = len(absent) == len(spellings)
    if all_absent or (absent and not skips_absent):
        lines = "".join(f"\n  row {rows[images.index(image)]}: {image[:200]}" for image in absent[:_MAX_LISTED])
        if len(absent) > _MAX_LISTED:
            lines += "\n  ..."
        advice = "Unpack them there." if all_absent else "Add them, or leave them out with data.skip_damaged=true."
        count = f"{len(absent):,} of the {len(spellings):,} images that {source} lists"
        raise InputError(f"{count} are not in {paths.folder}:{lines}\n{advice}")
    samples = Samples(source)
    samples.only_for_training = True
    samples.add_all(labels, (spellings[image] or image for image in images), texts, rows)
    samples.files = FolderFiles(paths.folder, samples.names)
    return AnnotatedSamples(samples)
