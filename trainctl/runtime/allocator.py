"""Keeping glibc from giving a step's memory back to the system, only to fault it in again a step later."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_MB = 1 << 20
_USUAL = 32 * _MB  # as far as glibc raises its threshold by itself, and all that it accepts before 2.35
_LARGEST_KEPT = 256 * _MB
_MOST_IDLE = 2047 * _MB


@contextmanager
def keeping_memory() -> Iterator[None]:
    """For training on the CPU, where those faults can take a fifth of a step. The user's own malloc settings win."""
    chosen = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if chosen or "malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
    libc.mallopt(_TRIM_THRESHOLD, _MOST_IDLE)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _USUAL)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL)
        libc.malloc_trim(0)
