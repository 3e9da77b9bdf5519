"""Reading a split's images by their numbers: in place from a tar on disk, and otherwise through the cache."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from trainctl.data.io.hashing import hash_bytes
from trainctl.data.shards.archive import Archive, DamagedShard
from trainctl.data.shards.cache import LIMIT_VARIABLE, PieceWriter, ShardCache, piece_name
from trainctl.data.shards.places import ImagePlaces
from trainctl.data.shards.source import THREADS, Shard, Span
from trainctl.utils.errors import InputError, RunError

_ATTEMPTS = 3  # after bytes that fail their hash, or a piece that another process has evicted at once


class ShardFiles:
    """Each image's bytes. They are always checked against the index, so a shard cannot change unnoticed.

    No file stays open and no thread outlives a call, so workers may be forked at any time.
    """

    def __init__(self, places: ImagePlaces, cache: ShardCache) -> None:
        self._places = places
        self._cache = cache
        self._pending: dict[
            int, Future[bytes] | Future[None]
        ] = {}  # by image: its bytes, or None once its piece is cached

    def __getitem__(self, image: int) -> bytes:
        pending = self._pending.get(image)
        data = None if pending is None else pending.result()
        return self._read(image) if data is None else data

    def is_read_in_place(self, shard: int) -> bool:
        """Return whether the shard with that number is a plain tar on disk, which needs no cache."""
        return self._places.shards[shard].server is None and not self._places.is_compressed[shard]

    @contextmanager
    def fetching(self, images: list[int], whole_pieces: bool) -> Iterator[None]:
        """Fetch, in threads, those of these images that are not at hand, while the caller reads them.

        Args:
            images: In the order in which they will be read.
            whole_pieces: Whether their neighbours will be read soon, and so should be cached along with them.
        """
        pool = ThreadPoolExecutor(THREADS, thread_name_prefix="trainctl-shards")
        by_piece: dict[range, Future[None]] = {}
        try:
            for image in images:
                shard = self._places.shard_of(image)
                if self.is_read_in_place(shard):
                    continue
                piece = self._places.piece_of(image)
                if piece not in by_piece:
                    if self._cache.has(self._name(piece)):
                        continue
                    if not self._places.is_compressed[shard] and not (whole_pieces and self._cache.is_writable):
                        self._pending[image] = pool.submit(self._read, image)
                        continue
                    by_piece[piece] = pool.submit(self._fetch, piece)
                self._pending[image] = by_piece[piece]
            yield
        finally:
            self._pending = {}
            pool.shutdown(cancel_futures=True)

    def _read(self, image: int) -> bytes:
        places = self._places
        number = places.shard_of(image)
        shard = places.shards[number]
        offset = places.offsets[image]
        size = places.sizes[image]
        for _ in range(_ATTEMPTS):
            if not self.is_read_in_place(number) and (data := self._from_cache(image)) is not None:
                return data
            if places.is_compressed[number]:
                self._fetch(places.piece_of(image))
                continue
            span = shard.read(offset, offset + size) if size else Span(offset, b"")
            if len(span.data) == shard.size:  # from a server that ignores ranges
                self._store(span, places.images_in(number))
            data = span.cut(offset, size)
            if hash_bytes(data) == places.hashes[image]:
                return data
        if not places.is_compressed[number]:
            raise _changed(shard)
        if (data := self._from_cache(image)) is not None:
            return data
        raise RunError(
            f"The cache in {self._cache.folder} cannot hold the compressed shard {shard.name}. Make room on its disk, "
            f"raise {LIMIT_VARIABLE}, or decompress the shards."
        )

    def _from_cache(self, image: int) -> bytes | None:
        places = self._places
        piece = places.piece_of(image)
        name = self._name(piece)
        data = self._cache.read(name, sum(places.sizes[piece.start : image]), places.sizes[image])
        if data is not None and hash_bytes(data) != places.hashes[image]:
            self._cache.discard(name)
            return None
        return data

    def _fetch(self, piece: range) -> None:
        """Put a piece in the cache, unless another thread or process does."""
        places = self._places
        number = places.shard_of(piece.start)
        shard = places.shards[number]
        name = self._name(piece)
        is_compressed = places.is_compressed[number]
        with ExitStack() as lock:
            with suppress(OSError):  # then the piece cannot be stored either, which the cache reports
                lock.enter_context(self._cache.making(_digest(shard) if is_compressed else name))
            if self._cache.has(name) or not self._cache.is_writable:
                return
            if is_compressed:
                self._decompress(number)
                return
            span = shard.read(places.offsets[piece[0]], places.offsets[piece[-1]] + places.sizes[piece[-1]])
            self._store(span, places.images_in(number) if len(span.data) == shard.size else piece)

    def _store(self, span: Span, images: range) -> None:
        """Cache some whole pieces. Their bytes are checked as they are read."""
        places = self._places
        pieces = PieceWriter(self._cache, places.piece_bytes)
        for image in images:
            offset = places.offsets[image]
            pieces.add(offset, span.cut(offset, places.sizes[image]), places.hashes[image])
        pieces.finish()

    def _decompress(self, number: int) -> None:
        """Cache all the pieces of a compressed shard."""
        places = self._places
        shard = places.shards[number]
        pieces = PieceWriter(self._cache, places.piece_bytes)
        archive = Archive(shard)
        for image in places.images_in(number):
            try:
                data = archive.contents(places.offsets[image], places.sizes[image])
            except DamagedShard:
                raise _changed(shard) from None
            if hash_bytes(data) != places.hashes[image]:
                raise _changed(shard)
            pieces.add(places.offsets[image], data, places.hashes[image])
        pieces.finish()

    def _name(self, piece: range) -> str:
        return piece_name(np.frombuffer(self._places.hashes, np.uint64)[piece.start : piece.stop])


def _digest(shard: Shard) -> str:
    return hashlib.sha256(ascii(shard.name).encode()).hexdigest()


def _changed(shard: Shard) -> InputError:
    return InputError(
        f"The shard {shard.name} has been changed or damaged since it was indexed. Put it back, and resume the run."
    )
