"""A folder that gets a picture for each input of `predict`: its mask, or the input with the prediction drawn on it."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from trainctl.inference.destination import staged, writing
from trainctl.inference.protected import refuse_overwriting
from trainctl.utils.errors import InputError

_SOFTWARE_TAG = "trainctl predict"  # in a picture's metadata, to tell it from a photo or a mask drawn by hand
_CHECKSUM_KEY = "trainctl pixels"


class PictureFolder:
    """Writes `STEM.SUFFIX` for each input. It may replace a picture from an earlier `predict`, but no other file.

    Args:
        folder: Where to write.
        suffix: `.png` or `.jpg`.
        input_folders: The folders that were named as inputs. Their subfolders are repeated in `folder`.
        config: The run's config, whose data is never written over.
    """

    def __init__(self, folder: Path, suffix: str, input_folders: Sequence[Path], config: Mapping[str, Any]) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Name a folder for the pictures.")
        self.folder = folder
        self._suffix = suffix
        self._config = config
        self._input_folders = input_folders
        self._inputs: dict[str, str] = {}  # by the name of their picture, as a file system without letter case has it

    def write(self, picture: Image.Image, name: str) -> None:
        """Write the picture of the input that is called `name`."""
        target = self._target(Path(name))
        earlier = self._inputs.setdefault(str(target).casefold(), name)
        if earlier != name:
            raise InputError(f"Both {earlier} and {name} would be written to {target}. Rename one, or take them apart.")
        if target.exists() and not _is_ours(target):
            raise InputError(
                f"{target} exists, and is not from `trainctl predict`, or was edited. Choose another folder."
            )
        refuse_overwriting(target, [self._config])
        with staged(target) as temporary, writing(target):
            if self._suffix == ".png":
                metadata = PngImagePlugin.PngInfo()
                metadata.add_text("Software", _SOFTWARE_TAG)
                metadata.add_text(_CHECKSUM_KEY, _checksum(picture))
                picture.save(temporary, "PNG", pnginfo=metadata)
            else:
                picture.save(temporary, "JPEG", quality=90, subsampling=0, comment=_SOFTWARE_TAG)

    def _target(self, source: Path) -> Path:
        parent = next((folder for folder in self._input_folders if source.is_relative_to(folder)), None)
        within = source.parent.relative_to(parent) if parent else Path()
        return self.folder / ("" if ".." in within.parts else within) / (source.stem + self._suffix)


def _is_ours(path: Path) -> bool:
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG", "JPEG"]) as image,
    ):
        if image.format == "PNG":  # an editor may keep the metadata of a mask that was corrected by hand
            return image.info.get(_CHECKSUM_KEY) == _checksum(image)
        return image.info.get("comment") == _SOFTWARE_TAG.encode()
    return False


def _checksum(picture: Image.Image) -> str:
    return f"{zlib.crc32(picture.tobytes()):08x}"
