"""A split's samples, in a few flat buffers.

Reading a Python object changes its reference count, so a list of them would be copied, page by page, into every worker.
"""

import hashlib
import os
import unicodedata
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from trainctl.data.tables import place

T = TypeVar("T")
RawLabel = str | tuple[str, ...]

_PROBES = 9


class Blobs:
    def __init__(self) -> None:
        self._data, self._ends = bytearray(), array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._data[self._ends[index] : self._ends[index + 1]])

    def append(self, value: bytes) -> None:
        self._data += value
        self._ends.append(len(self._data))


class Strings:
    def __init__(self) -> None:
        self._blobs = Blobs()

    def __len__(self) -> int:
        return len(self._blobs)

    def __getitem__(self, index: int) -> str:
        return self._blobs[index].decode(errors="surrogatepass")

    def append(self, value: str) -> None:
        self._blobs.append(value.encode(errors="surrogatepass"))


class Coded(Generic[T]):
    """A column whose values repeat: each is kept once, and numbered in the order of first sight."""

    def __init__(self) -> None:
        self.values: dict[T, int] = {}
        self._codes = array("i")

    def append(self, value: T) -> None:
        self._codes.append(self.values.setdefault(value, len(self.values)))

    @property
    def codes(self) -> np.ndarray:
        return np.array(self._codes, dtype=np.int64)

    def first(self, value: T) -> int:
        return self._codes.index(self.values[value])


class Images(Protocol):
    def __getitem__(self, index: int) -> str | bytes: ...


class Files:
    def __init__(self, folder: str, names: Strings) -> None:
        self._folder, self._names = folder, names

    def __getitem__(self, index: int) -> str:
        return os.path.join(self._folder, self._names[index])  # noqa: PTH118  (once per sample)


class Samples:
    """What one folder or table holds, before its labels are understood."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self.names = Strings()  # of the images, relative to their folder
        self.images: Images | None = None
        self.texts: Strings | None = None
        self.labels: Coded[RawLabel] = Coded()
        self.groups: Coded[str] = Coded()
        self.lines = array("q")  # in a table
        self.label_columns: list[str] = []  # if there are several, or the label is a number
        self.classes: list[str] | None = None  # if the source gives them an order of its own
        self.only_for_training = False
        self._count, self._digest = 0, b""

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> tuple[str, ...]:
        return ("image",) * (self.images is not None) + ("text",) * (self.texts is not None)

    def add(self, label: RawLabel, name: str | None = None, text: str | None = None, line: int | None = None) -> None:
        self._count += 1
        self.labels.append(label)
        if name is not None:
            self.names.append(name)
        if text is not None:
            self.texts = self.texts or Strings()
            self.texts.append(text)
        if line is not None:
            self.lines.append(line)
        entry = unicodedata.normalize("NFC", f"{name}\0{text}\0{label}\0")
        # Chained, since a hash object could not be pickled for a spawned worker.
        self._digest = hashlib.blake2b(self._digest + entry.encode(errors="surrogatepass"), digest_size=8).digest()

    def place(self, index: int) -> str:
        if not self.lines:
            return f"{self.source}/{self.names[index]}"
        line = self.lines[index]
        return place(self.source, line) if isinstance(self.source, Path) else f"{self.source}, row {line}"

    def fingerprint(self) -> str:
        """Of relative names, texts and labels, so it survives a move."""
        return self._digest.hex()

    def probes(self) -> list[int]:
        """A few samples spread over the whole."""
        return sorted({index * len(self) // _PROBES for index in range(_PROBES)})

    def image_checksums(self) -> list[int]:
        """They tell apart two sets of images that are named alike."""
        return [] if self.images is None else [_checksum(self.images[index]) for index in self.probes()]


Source = Callable[[], Samples | None]
"""Reads a split. None stands for one without labels."""


def _checksum(image: str | bytes) -> int:
    try:
        if isinstance(image, bytes):
            return zlib.crc32(image)
        with Path(image).open("rb") as file:
            return zlib.crc32(file.read(1 << 20))
    except OSError:
        return 0
