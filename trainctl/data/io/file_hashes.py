"""Cached hashes of many files. A hash is reused while its file's stamp (name, size and times) stays the same.

CACHE/hashes/DIGEST.npy     for one folder or table: a row of stamps, sorted, and a row of the files' hashes
"""

import hashlib
import os
import sys
import uuid
import zlib
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.hashing import combine, hash_text
from trainctl.utils.messages import log

_THREADS = 8  # they mostly wait for the disk
_FILES_PER_TASK = 256
_MIN_FILES_FOR_PROGRESS = 5000


def hash_files(paths: Sequence[str], source: str) -> np.ndarray:
    """Hash each file's bytes.

    An unreadable file gets the hash of its name, and is left for the decoder to report.

    Args:
        paths: The files.
        source: The folder or table that lists them, which names their entry in the cache.

    Returns:
        A uint64 array of shape (len(paths),).
    """
    entry = cache_folder("hashes") / f"{hash_text(os.path.abspath(source)):016x}.npy"  # noqa: PTH100
    stamps = _stamps(paths)
    cached_stamps, cached_hashes = _load(entry)
    positions = np.searchsorted(cached_stamps, stamps).clip(max=len(cached_stamps) - 1)
    hashes = cached_hashes[positions]
    misses = np.flatnonzero(cached_stamps[positions] != stamps)
    if len(misses):
        hashes[misses] = _hash_in_threads([paths[index] for index in misses.tolist()], source)
        order = np.argsort(stamps)
        _save(entry, np.stack([stamps[order], hashes[order]]))
    return hashes


def _stamps(paths: Sequence[str]) -> np.ndarray:
    """Hash each file's name, size and times.

    The times include `ctime`, since a copy can keep a file's size and modification time but not that.
    """
    fields = array("q")
    for path in paths:
        name = os.fsencode(path)
        try:
            stat = os.stat(name)  # noqa: PTH116  (once per sample)
        except (OSError, ValueError):
            fields.extend((zlib.crc32(name), zlib.adler32(name), -1, 0, 0))
        else:
            fields.extend((zlib.crc32(name), zlib.adler32(name), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return combine(*np.frombuffer(fields, np.int64).reshape(-1, 5).T)


def _hash_in_threads(paths: list[str], source: str) -> list[int]:
    from rich.console import Console
    from rich.progress import track

    show_progress = len(paths) >= _MIN_FILES_FOR_PROGRESS
    if show_progress:
        log.info(f"Hashing {len(paths):,} files of {source}. Later starts read only those that have changed.")
    batches = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="trainctl-hash")
    try:
        hashed = pool.map(lambda batch: [_hash_file(path) for path in batch], batches)
        if show_progress and sys.stderr.isatty():
            hashed = iter(track(hashed, "Hashing", len(batches), console=Console(stderr=True), transient=True))
        return [value for batch in hashed for value in batch]
    finally:
        pool.shutdown(cancel_futures=True)


def _hash_file(path: str) -> int:
    """Return `hash_bytes` of a file's contents, reading it in chunks."""
    digest = hashlib.sha256()
    try:
        with Path(path).open("rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except (OSError, ValueError):
        return hash_text(Path(path).name)
    return int.from_bytes(digest.digest()[:8], "little")


def _load(entry: Path) -> np.ndarray:
    """Return a cache entry's stamps and hashes, or a placeholder if it is missing or invalid."""
    with suppress(OSError, ValueError, EOFError):
        table = np.load(entry)
        if table.dtype == np.uint64 and table.ndim == 2 and len(table) == 2 and table.size:
            return table
    return np.zeros((2, 1), np.uint64)


def _save(entry: Path, table: np.ndarray) -> None:
    """Write a cache entry atomically. Errors are ignored, since they cost only the time to hash again."""
    temporary = entry.with_name(f".{uuid.uuid4().hex}.npy")
    with suppress(OSError):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            np.save(temporary, table)
            temporary.replace(entry)
        finally:
            temporary.unlink(missing_ok=True)
