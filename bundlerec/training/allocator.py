"""Keeping freed memory for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Options of glibc's mallopt, and the values that its own tuning reaches in a process with large arrays.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
USUAL = {TRIM_THRESHOLD: 2**26, MMAP_THRESHOLD: 2**25, MMAP_MAX: 2**16}
REUSING = USUAL | {TRIM_THRESHOLD: 2**31 - 1, MMAP_MAX: 0}


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _set(options: dict[int, int]) -> None:
    if libc := _glibc():
        for option in options.items():
            libc.mallopt(*option)


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and faulting it in again can double a step's time."""
    _set(REUSING)
    try:
        yield
    finally:
        _set(USUAL)
        release_freed_memory()
