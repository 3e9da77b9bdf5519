"""Reading a shard from its start to its end, as a tar that may be compressed."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from trainctl.data.shards.source import Shard, Span
from trainctl.utils.errors import InputError

_LOCAL_CHUNK = 1 << 20
_REMOTE_CHUNK = 8 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_END_OF_ARCHIVE = bytes(tarfile.BLOCKSIZE)


class DamagedShard(InputError):
    """The error for a shard that is no complete tar. Its message is the shard's name and the reason."""


class Archive:
    """A shard's tar, decompressed, as a file that can only be read forward.

    Attributes:
        is_compressed: Whether the shard is, so that a part of it cannot be read by itself.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        chunks = _Chunks(shard)
        decompressors = [opener for magic, opener in _DECOMPRESSORS.items() if chunks.starts_with(magic)]
        self.is_compressed = bool(decompressors)
        self._file = decompressors[0](chunks) if decompressors else chunks
        self._position = 0
        self._last_read = b""

    def members(self) -> Iterator[tarfile.TarInfo]:
        """Yield each member, and then check that the tar is complete. `contents` reads the member at hand."""
        try:
            with tarfile.TarFile(fileobj=self) as tar:  # type: ignore[arg-type]
                while member := tar.next():
                    yield member
                    tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
        except tarfile.TarError:
            raise self._damaged(self._reason_for_stopping()) from None
        # Past the first member, tarfile takes a missing or unreadable header for the end.
        if self._last_read != _END_OF_ARCHIVE:
            raise self._damaged(self._reason_for_stopping())
        end = self._position - tarfile.BLOCKSIZE
        while rest := self.read(_LOCAL_CHUNK):
            if rest.strip(b"\0"):
                raise self._damaged(f"it goes on after an end mark at byte {end:,}, as tars joined by `cat` also do")

    def contents(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, which must not lie before what has been read."""
        self.seek(offset)
        data = self.read(size)
        if len(data) < size:
            raise self._damaged("it is cut short")
        return data

    def read(self, size: int) -> bytes:
        try:
            self._last_read = self._file.read(size)
        except EOFError:
            raise self._damaged("it is cut short") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:  # a failure to fetch its bytes is none of these
            raise self._damaged(f"it cannot be decompressed ({error})") from None
        self._position += len(self._last_read)
        return self._last_read

    def seek(self, offset: int) -> None:
        while self._position < offset and self.read(min(offset - self._position, _LOCAL_CHUNK)):
            pass

    def tell(self) -> int:
        return self._position

    def _reason_for_stopping(self) -> str:
        if self._position <= tarfile.BLOCKSIZE:
            return "it is not a tar file" if self._position else "it is empty"
        if len(self._last_read) < tarfile.BLOCKSIZE:
            return "it is cut short"
        return f"the header at byte {self._position - tarfile.BLOCKSIZE:,} is unreadable"

    def _damaged(self, reason: str) -> DamagedShard:
        return DamagedShard(f"{self._shard.name}: {reason}")


class _Chunks:
    """A shard's own bytes as a file. They are fetched a chunk at a time, so that a retry repeats only one chunk."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._position = 0
        self._chunk = self._fetch()

    def starts_with(self, magic: bytes) -> bool:
        return self._chunk.data.startswith(magic)

    def read(self, size: int) -> bytes:
        parts = []
        while size and self._chunk.data:
            part = self._chunk.cut(self._position, size)
            if not part:
                self._chunk = self._fetch()
            parts.append(part)
            self._position += len(part)
            size -= len(part)
        return b"".join(parts)

    def _fetch(self) -> Span:
        shard = self._shard
        stop = min(shard.size, self._position + (_LOCAL_CHUNK if shard.server is None else _REMOTE_CHUNK))
        return shard.read(self._position, stop) if self._position < stop else Span(self._position, b"")
