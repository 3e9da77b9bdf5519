"""Whether glibc keeps freed memory for the next step, which is faster, or gives it back to the system."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameter numbers of mallopt, from malloc.h
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MB = 1 << 20
_DEFAULT_THRESHOLD = 32 * _MB  # as far as glibc raises its threshold by itself, and all that it accepts before 2.35
_LARGEST_KEPT = 256 * _MB
_SMALLEST_RETURNED = _MB // 2
_MAX_IDLE = 2047 * _MB


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Make glibc keep freed memory, unless the user has malloc settings of their own.

    This is for training on the CPU, where page faults can take a fifth of a step.
    """
    with _thresholds(_LARGEST_KEPT, _MAX_IDLE):
        yield


@contextmanager
def returning_memory() -> Iterator[None]:
    """Make glibc give each freed tensor back at once, unless the user has malloc settings of their own.

    This is for a sharded model. It makes and frees whole blocks between its lasting shards, which fragments the heap
    to several times the size of the whole model.
    """
    with _thresholds(_SMALLEST_RETURNED, 2 * _DEFAULT_THRESHOLD):
        yield


@contextmanager
def _thresholds(own_mapping: int, idle: int) -> Iterator[None]:
    """Set the size from which a block gets a mapping of its own, and how much free memory the heap may hold."""
    user_settings = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if user_settings or "malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _DEFAULT_THRESHOLD)
    libc.mallopt(_MMAP_THRESHOLD, own_mapping)
    libc.mallopt(_TRIM_THRESHOLD, idle)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _DEFAULT_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _DEFAULT_THRESHOLD)
        libc.malloc_trim(0)
