"""Hashing many files once. A hash is kept for as long as its file's name, size and times stay the same.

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
_BATCH = 256
_WORTH_MENTIONING = 5000


def hash_files(paths: Sequence[str], source: str) -> np.ndarray:
    """Hash each file's bytes. One that cannot be read gets the hash of its name, and is left for the decoder to report.

    Args:
        paths: The files.
        source: The folder or table that lists them, which names their entry in the cache.
    """
    entry = cache_folder("hashes") / f"{hash_text(os.path.abspath(source)):016x}.npy"  # noqa: PTH100
    stamps = _stamps(paths)
    known_stamps, known_hashes = _load(entry)
    places = np.searchsorted(known_stamps, stamps).clip(max=len(known_stamps) - 1)
    hashes = known_hashes[places]
    new = np.flatnonzero(known_stamps[places] != stamps)
    if len(new):
        hashes[new] = _read([paths[index] for index in new.tolist()], source)
        order = np.argsort(stamps)
        _save(entry, np.stack([stamps[order], hashes[order]]))
    return hashes


def _stamps(paths: Sequence[str]) -> np.ndarray:
    """A copy can keep a file's size and its time of modification, but not its `ctime`."""
    facts = array("q")
    for path in paths:
        name = os.fsencode(path)
        try:
            found = os.stat(name)  # noqa: PTH116  (once per sample)
        except (OSError, ValueError):
            facts.extend((zlib.crc32(name), zlib.adler32(name), -1, 0, 0))
        else:
            facts.extend((zlib.crc32(name), zlib.adler32(name), found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return combine(*np.frombuffer(facts, np.int64).reshape(-1, 5).T)


def _read(paths: list[str], source: str) -> list[int]:
    from rich.console import Console
    from rich.progress import track

    many = len(paths) >= _WORTH_MENTIONING
    if many:
        log.info(f"Hashing {len(paths):,} files of {source}. Later starts read only those that have changed.")
    batches = [paths[start : start + _BATCH] for start in range(0, len(paths), _BATCH)]
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="trainctl-hash")
    try:
        hashed = pool.map(lambda batch: [_hash_file(path) for path in batch], batches)
        if many and sys.stderr.isatty():
            hashed = iter(track(hashed, "Hashing", len(batches), console=Console(stderr=True), transient=True))
        return [value for batch in hashed for value in batch]
    finally:
        pool.shutdown(cancel_futures=True)


def _hash_file(path: str) -> int:
    """The same as `hash_bytes` of its contents."""
    digest = hashlib.sha256()
    try:
        with Path(path).open("rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except (OSError, ValueError):
        return hash_text(Path(path).name)
    return int.from_bytes(digest.digest()[:8], "little")


def _load(entry: Path) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        table = np.load(entry)
        if table.dtype == np.uint64 and table.ndim == 2 and len(table) == 2 and table.size:
            return table
    return np.zeros((2, 1), np.uint64)


def _save(entry: Path, table: np.ndarray) -> None:
    """A cache that cannot be written costs only the time to hash again."""
    aside = entry.with_name(f".{uuid.uuid4().hex}.npy")
    with suppress(OSError):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            np.save(aside, table)
            aside.replace(entry)
        finally:
            aside.unlink(missing_ok=True)
