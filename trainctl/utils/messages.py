"""Messages for the user: standard error, and the run's `train.log`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainctl.utils.secrets import redact

log = logging.getLogger("trainctl")

FILE_ONLY = {"file_only": True}
"""As `extra=`, for a line that the terminal has been shown in another form."""


class _Stderr(logging.Handler):
    """A handler that prints redacted messages to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # Looked up each time, since a progress bar swaps the stream. A closed terminal must not end the run.
        with suppress(OSError, ValueError):
            print(prefix + redact(record.getMessage()), file=sys.stderr, flush=True)


class _File(logging.FileHandler):
    """A handler that writes redacted messages to a file."""

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. A full disk is reported by the next write that matters."""


stderr = _Stderr()
log.addHandler(stderr)
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """Also append messages to the file `path` within this context."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def only_warnings() -> Iterator[None]:
    """Drop messages below warnings within this context."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def human_time(seconds: float) -> str:
    """Format a duration as `45s`, `12m 05s`, `3h 20m` or `4d 6h`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
