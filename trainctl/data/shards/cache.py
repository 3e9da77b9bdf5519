"""A disk cache of pieces of shards, which stays within its limit however many processes share it.

    CACHE/shards/pieces/3fa9...     a piece: some neighbouring images of a shard, named after their hashes
    CACHE/shards/ledger             the bytes that the pieces take, or more. A writer holds a lock on it
    CACHE/shards/locks/3fa          held while something whose name starts so is being made

A piece appears whole, by a rename, and may be removed at any moment. Readers take no lock, and check what they read.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainctl.data.io.cache_folder import cache_folder, size_limit
from trainctl.storage.files import cause
from trainctl.utils.messages import log

LIMIT_VARIABLE = "TRAINCTL_SHARD_CACHE_GB"
_DEFAULT_GB = 20
_RESERVE = 10e9  # bytes, or a tenth of a small disk, that are left for checkpoints
_FULL_AFTER_EVICTION = 0.9  # so that the pieces need not be listed for each new one
_LEDGER_DIGITS = 20


class ShardCache:
    """The machine's cache of pieces. The least recently used ones make room for new ones.

    Attributes:
        folder: Where it is.
        limit: The most bytes that the pieces may take.
        is_writable: False once a piece could not be stored.
    """

    def __init__(self) -> None:
        self.folder = cache_folder("shards").absolute()
        self.limit = size_limit(LIMIT_VARIABLE, _DEFAULT_GB)
        self.is_writable = self.limit > 0
        self._pieces = self.folder / "pieces"

    def has(self, name: str) -> bool:
        """Return whether a piece is there, and mark it as recently used."""
        try:
            os.utime(self._pieces / name)
        except OSError:
            return False
        return True

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        """Return a part of a piece, or None if the piece is not there."""
        try:
            with (self._pieces / name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError:
            return None

    def add(self, name: str, images: Sequence[bytes]) -> None:
        """Store a piece, unless it is there. A failure is a warning, and this process then stores no more."""
        if not self.is_writable or self.has(name):
            return
        try:
            with self._locked_file(self.folder / "ledger") as ledger:
                self._pieces.mkdir(exist_ok=True)
                self._reserve(ledger, sum(map(len, images)))
                partial = self._pieces / "partial"  # one name will do under the lock, so kills leave at most one
                with partial.open("wb") as file:
                    file.writelines(images)
                partial.replace(self._pieces / name)
        except OSError as error:
            self.is_writable = False
            log.warning(f"No more shards are added to the cache in {self.folder}: {cause(error)}.")

    def discard(self, name: str) -> None:
        """Remove a piece that has proved corrupt."""
        with suppress(OSError):
            (self._pieces / name).unlink()

    @contextmanager
    def making(self, name: str) -> Iterator[None]:
        """Keep other threads and processes from making the same thing. `name` is a digest, in hexadecimal."""
        with self._locked_file(self.folder / "locks" / name[:3]):
            yield

    @contextmanager
    def _locked_file(self, path: Path) -> Iterator[BinaryIO]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        path.parent.mkdir(exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _reserve(self, ledger: BinaryIO, size: int) -> None:
        """Make room for `size` bytes and count them, or raise `OSError`."""
        recorded = ledger.read(_LEDGER_DIGITS)
        disk = shutil.disk_usage(self.folder)
        spare = disk.free - min(_RESERVE, disk.total / 10)
        if recorded.isdigit() and int(recorded) + size <= self.limit and size <= spare:
            used = int(recorded)
        else:
            used = self._evict(size, spare)
        ledger.seek(0)
        ledger.write(str(used + size).zfill(_LEDGER_DIGITS).encode())  # first, so that no piece goes uncounted

    def _evict(self, size: int, spare: float) -> int:
        """Remove old pieces until `size` bytes fit, given the disk's `spare` bytes. Return the bytes still used."""
        pieces = []
        for path in self._pieces.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                pieces.append((status.st_mtime_ns, status.st_size, path))
        used = sum(piece_size for _, piece_size, _ in pieces)
        if size > self.limit:
            raise OSError(f"{LIMIT_VARIABLE} allows less than one piece of {size / 1e6:.2g} MB")
        if size > used + spare:
            raise OSError("its disk is nearly full")
        room = min(self.limit, used + spare)
        for _, piece_size, path in sorted(pieces):
            if used + size <= _FULL_AFTER_EVICTION * room:
                break
            path.unlink(missing_ok=True)
            used -= piece_size
        return used


class PieceWriter:
    """Puts one shard's images in the cache as they go by, in order.

    A piece is the images that begin within the same `piece_bytes` of the tar.
    """

    def __init__(self, cache: ShardCache, piece_bytes: int) -> None:
        self._cache = cache
        self._piece_bytes = piece_bytes
        self._piece = 0
        self._images: list[bytes] = []
        self._hashes: list[int] = []

    def add(self, offset: int, image: bytes, image_hash: int) -> None:
        """Take the image that begins at `offset` of the tar."""
        if offset // self._piece_bytes != self._piece:
            self.finish()
            self._piece = offset // self._piece_bytes
        self._images.append(image)
        self._hashes.append(image_hash)

    def finish(self) -> None:
        """Store the piece at hand."""
        if self._images:
            self._cache.add(piece_name(np.array(self._hashes, np.uint64)), self._images)
        self._images = []
        self._hashes = []


def piece_name(hashes: np.ndarray) -> str:
    """Name a piece after its images' hashes, so that it can never be out of date."""
    return hashlib.blake2b(hashes.tobytes(), digest_size=16).hexdigest()
