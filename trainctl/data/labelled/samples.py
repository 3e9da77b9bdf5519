"""A split's samples, in a few flat buffers.

Reading a Python object changes its reference count, so a list of them would be copied, page by page, into every worker.
"""

import hashlib
import os
import unicodedata
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise, repeat
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from trainctl.data.io.file_hashes import hash_files
from trainctl.data.io.hashing import combine, hash_bytes, hash_texts
from trainctl.data.io.tables import place

T = TypeVar("T")
RawLabel = str | tuple[str, ...]

_PROBE_COUNT = 9


class Blobs:
    """An append-only list of byte strings, stored in one buffer."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._data[self._ends[index] : self._ends[index + 1]])

    def __iter__(self) -> Iterator[bytes]:
        return (bytes(self._data[start:end]) for start, end in pairwise(self._ends))

    @property
    def sizes(self) -> np.ndarray:
        """The length of each item, in bytes."""
        return np.diff(self._ends)

    def append(self, value: bytes) -> None:
        self._data += value
        self._ends.append(len(self._data))

    def extend(self, values: Sequence[bytes]) -> None:
        self._ends.extend(islice(accumulate(map(len, values), initial=len(self._data)), 1, None))
        self._data += b"".join(values)


class Strings:
    """An append-only list of strings, stored in one buffer."""

    def __init__(self) -> None:
        self._blobs = Blobs()

    def __len__(self) -> int:
        return len(self._blobs)

    def __getitem__(self, index: int) -> str:
        return self._blobs[index].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (blob.decode("utf-8", "surrogatepass") for blob in self._blobs)

    @property
    def sizes(self) -> np.ndarray:
        """The length of each string, in UTF-8 bytes."""
        return self._blobs.sizes

    def append(self, value: str) -> None:
        self._blobs.append(value.encode(errors="surrogatepass"))

    def extend(self, values: Iterable[str]) -> None:
        self._blobs.extend([value.encode(errors="surrogatepass") for value in values])


class Coded(Generic[T]):
    """A categorical column: each distinct value is stored once, and numbered in order of first occurrence."""

    def __init__(self) -> None:
        self.values: dict[T, int] = {}
        self._codes = array("i")

    def append(self, value: T) -> None:
        self._codes.append(self.values.setdefault(value, len(self.values)))

    def extend(self, values: Iterable[T]) -> None:
        numbers = self.values
        self._codes.extend(numbers.setdefault(value, len(numbers)) for value in values)

    @property
    def codes(self) -> np.ndarray:
        """The number of each row's value, of shape (rows,)."""
        return np.array(self._codes, dtype=np.int64)

    def first(self, value: T) -> int:
        """Return the index of the first row with this value."""
        return self._codes.index(self.values[value])


class Files(Protocol):
    """Each sample's file, as its path or its contents."""

    def __getitem__(self, index: int) -> str | bytes: ...


class FolderFiles:
    """Files on disk, named relative to one folder."""

    def __init__(self, folder: str, names: Strings) -> None:
        self._folder = folder
        self._names = names

    def __getitem__(self, index: int) -> str:
        return os.path.join(self._folder, self._names[index])  # noqa: PTH118  (once per sample)

    def paths(self) -> list[str]:
        """Return the path of every file."""
        prefix = os.path.join(self._folder, "")  # noqa: PTH118
        return [name if name.startswith("/") else prefix + name for name in self._names]


class Samples:
    """The samples of one folder or table, with their labels as written.

    Args:
        source: The folder or table, or a description of it for messages.
        file_field: The name of the input field that the files are.

    Attributes:
        names: Each file's name, relative to its folder.
        files: Each sample's file, if the input has one.
        texts: Each sample's text, if the input has one.
        labels: Each sample's label, before it is parsed.
        groups: Each sample's group, if the source gives one.
        lines: Each sample's line, if the source is a table.
        label_columns: The label columns' names, which name the outputs if there are several or the label is a number.
        classes: The classes, if the source gives them an order of its own.
        only_for_training: Whether the source marks these as its training split. They are then not evaluated whole
            while it has other splits.
        text_pairs: Whether each text is two, joined by `join_pair`.
        embedded: The hashes of the files that the source itself contains.
    """

    def __init__(self, source: Path | str, file_field: str = "image") -> None:
        self.source = source
        self._file_field = file_field
        self.names = Strings()
        self.files: Files | None = None
        self.texts: Strings | None = None
        self.labels: Coded[RawLabel] = Coded()
        self.groups: Coded[str] = Coded()
        self.lines = array("q")
        self.label_columns: list[str] = []
        self.classes: list[str] | None = None
        self.only_for_training = False
        self.text_pairs = False
        self.embedded = array("Q")
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the inputs that each sample has."""
        columns = {self._file_field: self.files, "text": self.texts}
        return tuple(name for name, column in columns.items() if column is not None)

    def add(self, label: RawLabel, name: str | None = None, text: str | None = None, line: int | None = None) -> None:
        """Append a sample: its label, and its file's name, its text and its line where it has them."""
        self._count += 1
        self.labels.append(label)
        if name is not None:
            self.names.append(name)
        if text is not None:
            self.texts = self.texts or Strings()
            self.texts.append(text)
        if line is not None:
            self.lines.append(line)

    def add_all(
        self, labels: Sequence[RawLabel], names: Iterable[str], texts: Iterable[str], lines: Iterable[int]
    ) -> None:
        """Append many samples that each have a file and a text, several times as fast as `add` would."""
        self._count += len(labels)
        self.labels.extend(labels)
        self.names.extend(names)
        self.texts = self.texts or Strings()
        self.texts.extend(texts)
        self.lines.extend(lines)

    def place(self, index: int) -> str:
        """Return where a sample is, for a message: its path, or its table and line."""
        if not self.lines:
            return f"{self.source}/{self.names[index]}"
        line = self.lines[index]
        return place(self.source, line) if isinstance(self.source, Path) else f"{self.source}, row {line}"

    @cached_property
    def input_hashes(self) -> np.ndarray:
        """A hash of each sample's input: the bytes of its file, and its text."""
        columns = [] if self.files is None else [self._file_hashes()]
        if self.texts is not None:
            columns.append(hash_texts(self.texts))
        return combine(*columns)

    @property
    def split_keys(self) -> np.ndarray:
        """What decides each sample's side of a hold-out, and its fold, where there are no groups."""
        return self.input_hashes

    @cached_property
    def hashes(self) -> np.ndarray:
        """A hash of each sample's input and label. File names are not hashed, so files may be moved."""
        label_hashes = hash_texts(map(ascii, self.labels.values))[self.labels.codes]
        columns = [self.input_hashes, label_hashes]
        if self.texts is not None:
            columns.append(self.texts.sizes)
        return combine(*columns)

    def format_1_fingerprint(self) -> str:
        """Return the fingerprint that a run in format 1 recorded: a digest of relative names, texts and labels."""
        names = self.names if len(self.names) else repeat(None)
        labels = list(self.labels.values)
        digest = b""
        for code, name, text in zip(self.labels.codes.tolist(), names, self.texts or repeat(None), strict=False):
            entry = unicodedata.normalize("NFC", f"{name}\0{text}\0{labels[code]}\0")
            digest = hashlib.blake2b(digest + entry.encode(errors="surrogatepass"), digest_size=8).digest()
        return digest.hex()

    def probes(self) -> list[int]:
        """Return the indices of a few evenly spaced samples."""
        return sorted({index * len(self) // _PROBE_COUNT for index in range(_PROBE_COUNT)})

    def image_checksums(self) -> list[int]:
        """Return the checksums of a few files, as a run in format 1 recorded them."""
        return [] if self.files is None else [_checksum(self.files[index]) for index in self.probes()]

    def _file_hashes(self) -> np.ndarray:
        assert self.files is not None
        if len(self.embedded) == len(self):
            return np.array(self.embedded, np.uint64)
        if isinstance(self.files, FolderFiles):
            hashes = hash_files(self.files.paths(), str(self.source))
            return np.where(self.names.sizes > 0, hashes, 0)  # a pair's image may be missing
        if isinstance(self.files, Blobs):
            return np.fromiter((hash_bytes(contents) if contents else 0 for contents in self.files), np.uint64)
        return hash_files([str(self.files[index]) for index in range(len(self))], str(self.source))


Source = Callable[[], Samples | None]
"""A function that reads a split. It returns None if the split has no labels."""


def _checksum(file: str | bytes) -> int:
    """Return the CRC of the given contents, or of the first MiB at the given path. An unreadable file gives 0."""
    try:
        if isinstance(file, bytes):
            return zlib.crc32(file)
        with Path(file).open("rb") as stream:
            return zlib.crc32(stream.read(1 << 20))
    except OSError:
        return 0
