"""A disk cache of decoded images. Any failure here costs only the time to decode them again.

    CACHE/images/BUCKET/        one source of images, decoded one way
        ledger                  a byte for each block that the entries take; the bucket's users hold a shared lock on it
        3f/3fa9...              an entry: a header, then the pixels

An entry is written in place and trusted only if its checksum matches. So writers need no lock, since they all write
the same bytes, and one that is killed leaves nothing to clean up.
"""

import fcntl
import hashlib
import math
import os
import shutil
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, features

from trainctl import __version__
from trainctl.data.io.cache_folder import cache_folder, size_limit
from trainctl.storage.files import cause
from trainctl.utils.messages import log

LIMIT_VARIABLE = "TRAINCTL_IMAGE_CACHE_GB"
_DEFAULT_GB = 20
_RESERVE = 10e9  # bytes, or a tenth of a small disk, that are left for checkpoints
_BLOCK = 4096
_LEDGER = "ledger"
_HEADER = struct.Struct("<16s4I")  # the stamp's digest, and the shape, padded with zeros
_PIXELS_OFFSET = 4 + _HEADER.size  # after the checksum of header and pixels


class ImageCache:
    """One bucket of the cache.

    Args:
        identity: Everything that the entries' pixels depend on, apart from the files themselves.
    """

    def __init__(self, *identity: object) -> None:
        self._limit = size_limit(LIMIT_VARIABLE, _DEFAULT_GB)
        self._folder = cache_folder("images").absolute() / _digest((identity, _decoder_versions())).hex()
        self._ledger: BinaryIO | None = None
        self._opened = False
        self._writable = True
        self._lock = Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ledger": None, "_opened": False, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=Lock())

    def __del__(self) -> None:
        if ledger := getattr(self, "_ledger", None):
            ledger.close()

    def get(self, name: str, stamp: object, decode: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the uint8 array stored under `name` with the same `stamp`, or else call `decode` and store that."""
        if not self._limit:
            return decode()
        self._open()
        key = _digest(name).hex()
        version = _digest(stamp)
        path = self._folder / key[:2] / key
        pixels = _read(path, version)
        if pixels is None:
            pixels = decode()
            if self._writable:
                try:
                    self._write(path, version, np.ascontiguousarray(pixels))
                except OSError as error:
                    self._stop_writing(cause(error))
        return pixels

    def _open(self) -> None:
        """Create the bucket, mark it as recently used and lock it against eviction, once per process."""
        with self._lock:
            if self._opened:
                return
            self._opened = True
            with suppress(OSError):  # a read-only bucket can still be read
                self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
                self._ledger = (self._folder / _LEDGER).open("ab", buffering=0)
                os.utime(self._ledger.fileno())
                fcntl.flock(self._ledger, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _write(self, path: Path, version: bytes, pixels: np.ndarray) -> None:
        header = _HEADER.pack(version, *(*pixels.shape, 0, 0)[:4])
        old_size = _size(path)
        blocks = math.ceil((_PIXELS_OFFSET + pixels.nbytes) / _BLOCK) - math.ceil(old_size / _BLOCK)
        if self._ledger is None or not os.fstat(self._ledger.fileno()).st_nlink:  # or removed since it was opened
            raise OSError("it cannot be written to")
        if blocks > 0:
            self._make_room(blocks * _BLOCK)
            self._ledger.write(bytes(blocks))  # first, so that a kill cannot leave an entry uncounted
        path.parent.mkdir(exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(zlib.crc32(pixels.data, zlib.crc32(header)).to_bytes(4, "little") + header)
            file.write(pixels.data)
            file.truncate()

    def _make_room(self, size: int) -> None:
        """Make room for `size` bytes by evicting whole buckets, least recently used first, or raise `OSError`.

        This bucket's entries are never evicted, since every epoch needs them all.
        """
        ledgers = {}
        for bucket in self._folder.parent.iterdir():
            with suppress(OSError):
                ledgers[bucket] = (bucket / _LEDGER).stat()
        excess = size + _BLOCK * sum(ledger.st_size for ledger in ledgers.values()) - self._limit
        if size <= self._limit:
            for bucket in sorted(ledgers, key=lambda bucket: ledgers[bucket].st_mtime_ns):
                if excess > 0 and bucket != self._folder and _remove_unused(bucket):
                    excess -= _BLOCK * ledgers[bucket].st_size
        if excess > 0:
            raise OSError(f"it has reached its limit of {self._limit / 1e9:g} GB, which {LIMIT_VARIABLE} sets")
        disk = shutil.disk_usage(self._folder)
        if disk.free - size < min(_RESERVE, disk.total / 10):
            raise OSError(f"its disk has only {disk.free / 1e9:.1f} GB free")

    def _stop_writing(self, reason: str) -> None:
        with self._lock:
            if self._writable:
                log.warning(f"No more images are added to the cache in {self._folder.parent}: {reason}.")
            self._writable = False


def file_stamp(path: str) -> tuple[int, ...]:
    """Return a value that changes when the file does.

    It includes `ctime`, since a copy can keep a file's size and modification time but not that.
    """
    try:
        stat = os.stat(path)  # noqa: PTH116  (once per sample)
    except (OSError, ValueError):
        return ()  # for the decoder to report
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _read(path: Path, version: bytes) -> np.ndarray | None:
    """Return an entry's pixels, or None if it is missing, stale or corrupt."""
    try:
        with path.open("rb") as file:
            checksum = int.from_bytes(file.read(4), "little")
            header = file.read(_HEADER.size)
            stored, *sides = _HEADER.unpack(header)
            shape = [side for side in sides if side]
            if stored != version or _PIXELS_OFFSET + math.prod(shape) != os.fstat(file.fileno()).st_size:
                return None
            pixels = np.empty(shape, np.uint8)
            file.readinto(pixels.data)
    except (OSError, struct.error):
        return None
    return pixels if zlib.crc32(pixels.data, zlib.crc32(header)) == checksum else None


def _remove_unused(bucket: Path) -> bool:
    """Delete a bucket unless a process is using it. Return whether it was deleted."""
    try:
        with (bucket / _LEDGER).open("r+b") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for part in bucket.glob("[0-9a-f][0-9a-f]"):
                shutil.rmtree(part)
            (bucket / _LEDGER).unlink()  # last, so that what a kill leaves is still counted
    except OSError:
        return False
    with suppress(OSError):
        bucket.rmdir()
    return True


@cache
def _decoder_versions() -> tuple[str | None, ...]:
    return __version__, Image.__version__, features.version("jpg"), features.version("libjpeg_turbo")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
