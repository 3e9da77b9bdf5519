"""The base of the published image-text data sets, each a folder with a known layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.module import ImageTextData
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.labelled.samples import FolderFiles, RawLabel, Samples, Strings
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_MAX_LISTED = 10  # absent files in a message


@dataclass(kw_only=True, eq=False)
class PublishedPairs(ImageTextData):
    """A published data set of pairs, with ViLT's preprocessing as its default.

    It also takes the keys of `ImageTextData`.

    Args:
        root: The data set's folder, or the folder that its archive was unpacked in.
        allow_absent_images: Treat an image file that does not exist as a missing image, instead of as an error.
        image_size: The images' short side, or without `keep_aspect` their size.
        keep_aspect: Keep each image's aspect ratio, and pad the batch.
        tokenizer: The name or folder of a Hugging Face tokenizer. None makes a vocabulary of the training words.
    """

    root: Path | str
    allow_absent_images: bool = False
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = 384
    keep_aspect: bool = True
    tokenizer: str | None = "google-bert/bert-base-uncased"
    image_place: ClassVar[str | None] = None
    """The path from a table to its images, for `predict`.

    SPLIT and CLASS stand for the starts of the table's name and of the image file's name.
    """

    def describe_images(self, train: Samples) -> dict[str, Any]:
        return super().describe_images(train) | {"image_place": self.image_place}

    def folder_with(self, name: str, layout: str) -> Path:
        """Return `root`, or else the one folder in it, that contains `name`.

        Args:
            name: A file or folder that the data set has at its top.
            layout: A description of the expected files, for the error message.
        """
        root = Path(self.root)
        if not root.is_dir():
            raise InputError(f"'data.root': there is no folder {root}.")
        if (root / name).exists():
            return root
        candidates = [folder for folder in root.glob("*") if (folder / name).exists()]
        if len(candidates) != 1:
            raise InputError(f"'data.root': {root} has no {name}. It should hold {layout}.")
        return candidates[0]


class Collector:
    """A builder of one split's `Samples`, which checks that each image file exists.

    Args:
        source: The table or folder that lists the samples.
        folder: The folder that the images' paths start from.
        options: The data module, whose keys say what to do about absent files.
    """

    def __init__(self, source: Path, folder: Path, options: PublishedPairs) -> None:
        self._options = options
        self._paths = ImagePaths(source, folder)
        self._samples = Samples(source)
        self._samples.texts = Strings()
        self._samples.only_for_training = True
        self._absent: list[str] = []
        self._present_count = 0
        self._empty: list[str] = []

    def add(
        self, label: RawLabel, images: list[str], text: str, place: str, line: int | None = None, group: str = ""
    ) -> None:
        """Add a sample, unless it has neither an image nor a text.

        Args:
            label: The label as written.
            images: The paths where its image may be, of which the first that exists is taken. Empty if it has none.
            text: Its text, which may be empty.
            place: Where the sample is listed, for messages.
            line: Its line, if the source is a table.
            group: Its group, if it has one.
        """
        name = next(filter(None, map(self._paths.spelling, images)), "")
        if name:
            self._present_count += 1
        elif images:
            self._absent.append(f"{place}: {images[0][:200]}")
            name = "" if self._options.allow_absent_images else images[0]
        if not name and not text.strip():
            self._empty.append(place)
            return
        self._samples.add(label, name, text, line)
        if group:
            self._samples.groups.append(group)

    def finish(self, classes: list[str] | None = None) -> Samples:
        """Report absent files and empty samples, and return the split, with `classes` as the order of its classes."""
        samples = self._samples
        absent = self._absent
        allows_absent = self._options.allow_absent_images or self._options.skip_damaged
        if absent and not (self._present_count and allows_absent):
            lines = "".join(f"\n  {line}" for line in absent[:_MAX_LISTED])
            if len(absent) > _MAX_LISTED:
                lines += "\n  ..."
            advice = (
                "Fix the paths. Or set data.allow_absent_images=true to use those samples without an image, "
                "or data.skip_damaged=true to leave them out."
            )
            if not self._present_count:
                advice = "Unpack the images there."
            total = len(absent) + self._present_count
            raise InputError(f"{len(absent):,} of {total:,} images are not in {self._paths.folder}:{lines}\n{advice}")
        if not len(samples):
            raise InputError(f"{samples.source} gives no samples.")
        if self._empty:
            log.warning(f"Left out {len(self._empty):,} with neither image nor text: {abridge(self._empty, 3)}.")
        samples.files = FolderFiles(self._paths.folder, samples.names)
        samples.classes = classes
        return samples
