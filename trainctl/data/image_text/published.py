"""What the published data sets share: a folder laid out in a known way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.module import ImageTextData
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.labelled.samples import Files, RawLabel, Samples, Strings
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_LISTED = 10


@dataclass(kw_only=True, eq=False)
class PublishedPairs(ImageTextData):
    root: Path | str
    allow_absent_images: bool = False
    """Take an image file that is not there as a missing image, and not as a mistake."""
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = 384
    keep_aspect: bool = True
    tokenizer: str | None = "google-bert/bert-base-uncased"
    image_place: ClassVar[str | None] = None
    """From a table to its images, for `predict`. SPLIT and CLASS are the starts of the table's and file's names."""

    def describe_images(self, train: Samples) -> dict[str, Any]:
        return super().describe_images(train) | {"image_place": self.image_place}

    def folder_with(self, name: str, layout: str) -> Path:
        """`root`, or the one folder in it that an archive was unpacked to."""
        root = Path(self.root)
        if not root.is_dir():
            raise InputError(f"'data.root': there is no folder {root}.")
        found = [root] if (root / name).exists() else [each for each in root.glob("*") if (each / name).exists()]
        if len(found) != 1:
            raise InputError(f"'data.root': {root} has no {name}. It should hold {layout}.")
        return found[0]


class Collector:
    """A split's samples, each checked against the files."""

    def __init__(self, source: Path, folder: Path, options: PublishedPairs) -> None:
        self._samples, self._options, self._paths = Samples(source), options, ImagePaths(source, folder)
        self._samples.texts, self._samples.only_for_training = Strings(), True
        self._absent: list[str] = []
        self._present = 0
        self._empty: list[str] = []

    def add(
        self, label: RawLabel, images: list[str], text: str, place: str, line: int | None = None, group: str = ""
    ) -> None:
        """`images` are the places where the file may be; none if there is no image."""
        found = next(filter(None, map(self._paths.spelling, images)), "")
        self._present += bool(found)
        if images and not found:
            self._absent.append(f"{place}: {images[0][:200]}")
            found = "" if self._options.allow_absent_images else images[0]
        if not found and not text.strip():
            self._empty.append(place)
            return
        self._samples.add(label, found, text, line)
        if group:
            self._samples.groups.append(group)

    def finish(self, classes: list[str] | None = None) -> Samples:
        samples, options, absent = self._samples, self._options, self._absent
        if absent and (not self._present or not (options.allow_absent_images or options.skip_damaged)):
            lines = "".join(f"\n  {line}" for line in absent[:_LISTED]) + "\n  ..." * (len(absent) > _LISTED)
            advice = (
                "Correct them. Or set data.allow_absent_images=true to use those samples without an image, "
                "or data.skip_damaged=true to leave them out."
            )
            raise InputError(
                f"{len(absent):,} of {len(absent) + self._present:,} images are not in {self._paths.folder}:{lines}\n"
                + (advice if self._present else "Unpack the images there.")
            )
        if not len(samples):
            raise InputError(f"{samples.source} gives no samples.")
        if self._empty:
            log.warning(f"Left out {len(self._empty):,} with neither image nor text: {abridge(self._empty, 3)}.")
        samples.images, samples.classes = Files(self._paths.folder, samples.names), classes
        return samples
