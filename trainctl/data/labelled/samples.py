"""A split's samples, in a few flat buffers.

Reading a Python object changes its reference count, so a list of them would be copied, page by page, into every worker.
"""

import hashlib
import os
import unicodedata
import zlib
from array import array
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, repeat
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from trainctl.data.io.file_hashes import hash_files
from trainctl.data.io.hashing import combine, hash_bytes, hash_texts
from trainctl.data.io.tables import place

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

    def __iter__(self) -> Iterator[bytes]:
        return (bytes(self._data[start:end]) for start, end in pairwise(self._ends))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self._ends)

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

    def __iter__(self) -> Iterator[str]:
        return (blob.decode(errors="surrogatepass") for blob in self._blobs)

    @property
    def sizes(self) -> np.ndarray:
        """In bytes."""
        return self._blobs.sizes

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

    def paths(self) -> list[str]:
        prefix = os.path.join(self._folder, "")  # noqa: PTH118
        return [name if name.startswith("/") else prefix + name for name in self._names]


class Samples:
    """What one folder or table holds, before its labels are understood."""

    def __init__(self, source: Path | str, file_field: str = "image") -> None:
        self.source = source
        self._file_field = file_field  # the name of the input that the files are
        self.names = Strings()  # of the images, relative to their folder
        self.images: Images | None = None
        self.texts: Strings | None = None
        self.labels: Coded[RawLabel] = Coded()
        self.groups: Coded[str] = Coded()
        self.lines = array("q")  # in a table
        self.label_columns: list[str] = []  # if there are several, or the label is a number
        self.classes: list[str] | None = None  # if the source gives them an order of its own
        self.only_for_training = False
        self.text_pairs = False  # whether each text is two, joined by `tokens.join_pair`
        self.embedded = array("Q")  # the hashes of images that the source holds itself
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the inputs that each sample has."""
        columns = {self._file_field: self.images, "text": self.texts}
        return tuple(name for name, column in columns.items() if column is not None)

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

    def place(self, index: int) -> str:
        if not self.lines:
            return f"{self.source}/{self.names[index]}"
        line = self.lines[index]
        return place(self.source, line) if isinstance(self.source, Path) else f"{self.source}, row {line}"

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """The same for samples whose image files have the same bytes, and whose texts are the same."""
        columns = [] if self.images is None else [self._image_hashes()]
        if self.texts is not None:
            columns.append(hash_texts(self.texts))
        return combine(*columns)

    @cached_property
    def hashes(self) -> np.ndarray:
        """Of inputs and labels. Names have no part in them, so they survive a move."""
        labels = hash_texts(map(ascii, self.labels.values))[self.labels.codes]
        return combine(self.input_hashes, labels, *([] if self.texts is None else [self.texts.sizes]))

    def format_1_fingerprint(self) -> str:
        """What a run in format 1 recorded: a digest of relative names, texts and labels."""
        names = self.names if len(self.names) else repeat(None)
        labels = list(self.labels.values)
        digest = b""
        for code, name, text in zip(self.labels.codes.tolist(), names, self.texts or repeat(None), strict=False):
            entry = unicodedata.normalize("NFC", f"{name}\0{text}\0{labels[code]}\0")
            digest = hashlib.blake2b(digest + entry.encode(errors="surrogatepass"), digest_size=8).digest()
        return digest.hex()

    def probes(self) -> list[int]:
        """A few samples spread over the whole."""
        return sorted({index * len(self) // _PROBES for index in range(_PROBES)})

    def image_checksums(self) -> list[int]:
        """What a run in format 1 recorded of a few images."""
        return [] if self.images is None else [_checksum(self.images[index]) for index in self.probes()]

    def _image_hashes(self) -> np.ndarray:
        assert self.images is not None
        if len(self.embedded) == len(self):
            return np.array(self.embedded, np.uint64)
        if isinstance(self.images, Files):
            hashes = hash_files(self.images.paths(), str(self.source))
            return np.where(self.names.sizes > 0, hashes, 0)  # a pair's image may be missing
        if isinstance(self.images, Blobs):
            return np.fromiter((hash_bytes(image) if image else 0 for image in self.images), np.uint64)
        return hash_files([str(self.images[index]) for index in range(len(self))], str(self.source))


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
