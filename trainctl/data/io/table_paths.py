"""Look-up of the image file that a table's cell names."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

SplitPaths = Path | str | dict[str, Path | str | None] | None
"""One table or folder, or several by name."""

_IMPLIED_SUFFIXES = (".jpg", ".jpeg", ".png", ".JPG", ".tif")


class ImagePaths:
    """A resolver of a table's image paths. They are relative to the table, unless `root` names another folder."""

    def __init__(self, table: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> None:
        self.folder = os.fspath(root or Path(table).parent)

    def spelling(self, cell: str) -> str | None:
        """Return the cell's path as this file system spells it, or None if there is no such file."""
        for name in _spellings(cell):
            # This runs once per row, and os.path is several times faster than pathlib.
            if os.path.isfile(os.path.join(self.folder, name)):  # noqa: PTH113, PTH118
                return name
        return None

    def find(self, cell: str) -> str:
        """Return the file's path or, if it is missing, the path at which it was expected."""
        return str(Path(self.folder, self.spelling(cell) or cell))


def _spellings(cell: str) -> Iterator[str]:
    """Yield the file names that a cell may stand for, the likeliest first."""
    yield cell
    name = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111  (it never raises)
    for form in ("NFC", "NFD"):
        yield unicodedata.normalize(form, name)
    yield from (name + suffix for suffix in _IMPLIED_SUFFIXES)  # many tables list ids
