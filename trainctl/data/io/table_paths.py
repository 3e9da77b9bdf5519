"""Finding the image that a table's cell names."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

SplitPaths = Path | str | dict[str, Path | str | None] | None
"""One table or folder, or several by name."""

_ENDINGS = (".jpg", ".jpeg", ".png", ".JPG", ".tif")


class ImagePaths:
    """Paths are relative to the table, unless `root` names another folder."""

    def __init__(self, table: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> None:
        self.folder = os.fspath(root or Path(table).parent)

    def spelling(self, cell: str) -> str | None:
        """The cell as this file system spells it, or None if there is no such file."""
        isfile, join = os.path.isfile, os.path.join  # several times faster than pathlib, once per row
        return next((name for name in _spellings(cell) if isfile(join(self.folder, name))), None)

    def find(self, cell: str) -> str:
        """The file's path; or, if it is missing, the path at which it was expected."""
        return str(Path(self.folder, self.spelling(cell) or cell))


def _spellings(cell: str) -> Iterator[str]:
    yield cell
    name = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111  (it never raises)
    for form in ("NFC", "NFD"):
        yield unicodedata.normalize(form, name)
    yield from (name + ending for ending in _ENDINGS)  # many tables list ids
