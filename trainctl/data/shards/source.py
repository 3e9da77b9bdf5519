"""Reading a shard's bytes from disk or through fsspec, with retries, and with no secret in any message."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from trainctl.storage import files
from trainctl.utils.errors import InputError, RunError, TrainctlError
from trainctl.utils.extras import install_command
from trainctl.utils.messages import log

T = TypeVar("T")

THREADS = 8
"""How many requests a process has under way at once."""

_RETRIES = 8  # two minutes in all
_RETRIES_AT_START = 3  # a wrong address is then likelier than an outage
_LONGEST_WAIT_SECONDS = 60
_PASSING_STATUSES = (408, 429)
_USER = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:@]*:[^\s@]*)@")
_QUERY = re.compile(r"\?[^\s=/]*=[^\s'\"]*")

# By process and URL. A forked worker cannot use its parent's, and must not let them be collected either: closing
# their connections would take them out of the parent's event loop too.
_file_systems: dict[tuple[int, str], tuple[Any, str]] = {}


class Span(NamedTuple):
    """Bytes of a shard, and the offset of the first."""

    start: int
    data: bytes

    def cut(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from the shard's `offset`."""
        return self.data[offset - self.start : offset - self.start + size]


@dataclass(frozen=True)
class Shard:
    """One tar file.

    Attributes:
        name: Its path or URL without any secret, for messages.
        path: Its path on its file system.
        server: A URL that opens that file system, or None for the local one.
        size: Its length in bytes.
        version: What changes when it does, such as its ETag. It is empty if the server tells nothing of the kind.
    """

    name: str
    path: str = field(repr=False)
    server: str | None = field(repr=False)
    size: int
    version: str

    def read(self, start: int, stop: int) -> Span:
        """Return the bytes from `start` to `stop`. A web server that ignores ranges gives the whole shard."""
        return retrying(lambda: self._read_once(start, stop), self.name)

    def _read_once(self, start: int, stop: int) -> Span:
        if self.server is None:
            with open(self.path, "rb") as file:  # noqa: PTH123  (once per sample)
                file.seek(start)
                return Span(start, file.read(stop - start))
        data = file_system(self.server)[0].cat_file(self.path, start=start, end=stop)
        if len(data) == self.size:
            return Span(0, data)
        if len(data) != stop - start:
            raise OSError(f"the server sent {len(data):,} bytes in place of {stop - start:,}")
        return Span(start, data)


def file_system(url: str) -> tuple[Any, str]:
    """Return this process's fsspec file system for a URL, and the URL's path on it."""
    import fsspec

    key = (os.getpid(), url)
    if key not in _file_systems:
        try:
            _file_systems[key] = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except Exception as error:  # an unknown protocol, a missing package, or a back end that connects at once
            needs_s3 = isinstance(error, ImportError) and url.startswith("s3")
            hint = f"\n  {install_command('data')}" if needs_s3 else ""
            raise InputError(f"Cannot open {shown(url)}: {shown(files.cause(error))}.{hint}") from None
    return _file_systems[key]


def retrying(read: Callable[[], T], name: str, at_start: bool = False) -> T:
    """Call `read`, and retry with exponential backoff after each failure that may pass.

    Args:
        read: It must be safe to repeat.
        name: What it reads, for messages.
        at_start: Whether this is the first look at it, when a lasting failure is a mistake in the input.
    """
    retries = _RETRIES_AT_START if at_start else _RETRIES
    attempt = 0
    while True:
        try:
            return read()
        except TrainctlError:
            raise
        except Exception as error:  # each of fsspec's back ends has classes of its own
            failure = _underlying(error)
            reason = "it does not exist" if isinstance(failure, FileNotFoundError) else shown(files.cause(failure))
        if attempt == retries or not _may_pass(failure):
            raise (InputError if at_start else RunError)(f"Cannot read {name}: {reason}.")
        delay = min(_LONGEST_WAIT_SECONDS, files.FIRST_RETRY_SECONDS * 2**attempt)
        log.warning(f"Could not read {name}: {reason}. Trying again in {delay:g}s.")
        time.sleep(delay)
        attempt += 1


def shown(text: str) -> str:
    """Return a URL, or a message that holds some, without their users, passwords and queries."""
    return _QUERY.sub("", _USER.sub("", text))


def _underlying(error: BaseException) -> BaseException:
    """Return the real error behind fsspec's, which calls a file missing whenever a web server fails to describe it."""
    cause = error.__cause__
    is_from_web = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    return cause if cause and is_from_web and isinstance(error, FileNotFoundError) else error


def _may_pass(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return status >= 500 or status in _PASSING_STATUSES
    return not isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError)
