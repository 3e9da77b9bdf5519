"""Outliving the terminal. Once it has hung up, every write to it fails, so a `print` would end the run unsaved."""

import io
import os
import sys
from functools import partial
from typing import Any


def tolerate_hang_up() -> None:
    """Have Python's standard streams drop their output from the moment that their terminal hangs up.

    Waiting for SIGHUP is not enough: writes fail before it arrives, and a disowned job never gets it.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed and stream.isatty():
            file: Any = getattr(stream.buffer, "raw", stream.buffer)  # `python -u` has no buffer in between
            file.write = partial(_write_or_leave, file)


def leave_if_closed() -> None:
    """Redirect the descriptors of stdout and stderr to the null device if their terminal has hung up."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), descriptor)


def _write_or_leave(file: io.FileIO, data: bytes) -> int:
    try:
        return io.FileIO.write(file, data)
    except OSError:
        leave_if_closed()
        return io.FileIO.write(file, data)
