"""Food-101 (Bossard, Guillaumin and Van Gool), in the layout that torchvision downloads."""

import json
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.download import download
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import FolderFiles, Samples, Source
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_NAME = "food-101"


@dataclass(kw_only=True, eq=False)
class Food101(ImageOptions, LabelledData):
    """Food-101, with torchvision's class numbers.

    It also takes the keys of `ImageOptions` and `LabelledData`.

    Args:
        root: The `food-101` folder, or a folder that holds it or its archive. None is trainctl's cache.
            The archive is downloaded if neither is there.
    """

    root: Path | str | None = None

    def prepare(self) -> None:
        folder = self._folder()
        if (folder / "meta").is_dir():
            return
        archive = folder.with_name(f"{_NAME}.tar.gz")
        if not archive.is_file():
            from torchvision.datasets import Food101 as Published

            download(Published._URL, Published._MD5, archive.parent, f"the unpacked {_NAME} folder")
        log.info(f"Unpacking {archive}")
        try:
            with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".") as scratch, tarfile.open(archive) as tar:
                tar.extractall(scratch, filter="data")
                Path(scratch, _NAME).rename(folder)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise InputError(f"Cannot unpack {archive}: {error}. Remove it to have it downloaded again.") from None

    def input_fields(self) -> list[LabelledInput]:
        return [ImageInput(self)]

    def sources(self, evaluating: bool) -> dict[str, Source]:
        return {split: partial(self._read, split) for split in ("train", "test")}

    def _folder(self) -> Path:
        root = Path(self.root) if self.root else cache_folder("food101")
        return root if (root / "meta").is_dir() else root / _NAME

    def _read(self, split: str) -> Samples:
        folder = self._folder()
        listing = folder / "meta" / f"{split}.json"
        samples = Samples(folder / "images")
        try:
            for name, stems in sorted(json.loads(listing.read_bytes()).items()):
                for stem in stems:
                    samples.add(name, f"{stem}.jpg")
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"Cannot read Food-101's list of images, {listing}: {error}.") from None
        samples.files = FolderFiles(str(samples.source), samples.names)
        samples.only_for_training = True
        return samples
