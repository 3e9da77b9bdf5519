"""The cached indexes of shards. Each is made once, and used for as long as its shard's size and version stay the same.

CACHE/shards/indexes/DIGEST.json.gz
"""

import gzip
import hashlib
import json
import os
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

from trainctl.data.shards.archive import DamagedShard
from trainctl.data.shards.cache import PieceWriter, ShardCache
from trainctl.data.shards.scan import Layout, ShardIndex, scan
from trainctl.data.shards.source import THREADS, Shard, file_system, retrying, shown
from trainctl.storage.files import cause
from trainctl.utils.errors import InputError, TrainctlError
from trainctl.utils.messages import log
from trainctl.utils.secrets import redact

SHARED_VARIABLE = "TRAINCTL_SHARD_INDEXES"
_SCAN_VERSION = 1  # to be raised when `scan` finds something else in the same shard
_PROGRESS_SECONDS = 30


class Indexes:
    """Finds each shard's index: in the cache, else in the folder that machines share, else by reading the shard.

    Args:
        layout: Which members of a sample are read.
        cache: Holds the indexes, which do not count toward its limit.
        piece_bytes: The length of a piece, for keeping the images that are fetched on the way.
    """

    def __init__(self, layout: Layout, cache: ShardCache, piece_bytes: int) -> None:
        self.layout = layout
        self._cache = cache
        self._piece_bytes = piece_bytes
        self._shared = os.environ.get(SHARED_VARIABLE, "").rstrip("/")

    def prepare(self, shards: Sequence[Shard], source: str) -> dict[Shard, str]:
        """Make the indexes that are missing, and return a line of text for each damaged shard.

        Ranks that do this at the same time divide the work between them.
        """
        missing = [shard for shard in shards if not shard.version or not self._path(shard).exists()]
        if not missing:
            return {}
        gigabytes = sum(shard.size for shard in missing) / 1e9
        later = "Later starts reuse the indexes"
        if not all(shard.version for shard in missing):
            later = "Every start does, since their server gives no ETag or date"
        log.info(f"Indexing {len(missing):,} shards of {source} ({gigabytes:,.2f} GB). {later}.")
        keeps_images = sum(shard.size for shard in shards) <= self._cache.limit
        first = os.getpid() * THREADS % len(missing)
        faults = {}
        pool = ThreadPoolExecutor(THREADS, thread_name_prefix="trainctl-shards")
        try:
            jobs = {pool.submit(self._make, shard, keeps_images): shard for shard in missing[first:] + missing[:first]}
            reported = time.monotonic()
            for done, job in enumerate(as_completed(jobs), start=1):
                if fault := job.result():
                    faults[jobs[job]] = fault
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    log.info(f"  {done:,} of {len(missing):,} shards")
                    reported = time.monotonic()
        finally:
            pool.shutdown(cancel_futures=True)
        return faults

    def load(self, shard: Shard) -> ShardIndex:
        """Return a shard's index, which is made again if it has been removed or spoilt since `prepare`."""
        index = self._cached(shard)
        if index is None:
            fault = self._make(shard, keeps_images=False)
            index = self._cached(shard)
            if index is None:
                raise InputError(f"Cannot index {fault or shard.name}.")
        return index

    def _make(self, shard: Shard, keeps_images: bool) -> str | None:
        """Put a shard's index in the cache. Return a line of text instead if the shard is damaged."""
        path = self._path(shard)
        try:
            with self._cache.making(path.name):
                if shard.version and self._cached(shard):
                    return None
                stored = self._download(path.name) if shard.version else None
                if stored is None:
                    pieces = PieceWriter(self._cache, self._piece_bytes) if keeps_images else None
                    stored = _encode(scan(shard, self.layout, pieces))
                    self._upload(path.name, stored)
                path.parent.mkdir(exist_ok=True)
                partial = path.with_suffix(".partial")
                partial.write_bytes(stored)
                partial.replace(path)
        except DamagedShard as damage:
            return str(damage)
        except OSError as error:
            raise InputError(
                f"Cannot keep the shards' indexes in {self._cache.folder}: {cause(error)}. "
                "Name another place with the variable TRAINCTL_CACHE."
            ) from None
        return None

    def _cached(self, shard: Shard) -> ShardIndex | None:
        with suppress(OSError):
            return _decode(self._path(shard).read_bytes())
        return None

    def _download(self, name: str) -> bytes | None:
        """Return an index from the shared folder, if there is one and it has a valid one."""
        if not self._shared:
            return None
        system, folder = file_system(self._shared)

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                return system.cat_file(f"{folder}/{name}")
            return None

        stored = retrying(read, f"{shown(self._shared)}, which {SHARED_VARIABLE} names", at_start=True)
        return stored if stored and _decode(stored) else None

    def _upload(self, name: str, stored: bytes) -> None:
        """Put an index in the shared folder. Half of one fails its checksum, so no rename is needed."""
        if not self._shared:
            return
        try:
            system, folder = file_system(self._shared)
            if "://" not in self._shared:
                system.makedirs(folder, exist_ok=True)
            system.pipe_file(f"{folder}/{name}", stored)
        except TrainctlError:
            raise
        except Exception as error:  # each of fsspec's back ends has classes of its own
            log.warning(f"Could not put an index in {shown(self._shared)}: {shown(cause(error))}.")

    def _path(self, shard: Shard) -> Path:
        # The path has any query, which may choose the file. A renewed secret in it does not make another shard.
        identity = (_SCAN_VERSION, shard.name, redact(shard.path), shard.size, shard.version, self.layout)
        digest = hashlib.blake2b(ascii(identity).encode(), digest_size=16).hexdigest()
        return self._cache.folder / "indexes" / f"{digest}.json.gz"


def _encode(index: ShardIndex) -> bytes:
    return gzip.compress(json.dumps(vars(index), separators=(",", ":")).encode(), compresslevel=1)


def _decode(stored: bytes) -> ShardIndex | None:
    """Return the index, or None if it is corrupt."""
    try:
        index = ShardIndex(**json.loads(gzip.decompress(stored)))
    except (OSError, EOFError, zlib.error, ValueError, TypeError):
        return None
    index.labels = [tuple(label) if isinstance(label, list) else label for label in index.labels]
    return index
