"""Keeping freed memory for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# Options of glibc's mallopt, and the values that its own tuning reaches in a process with large arrays.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
USUAL = {TRIM_THRESHOLD: 2**26, MMAP_THRESHOLD: 2**25, MMAP_MAX: 2**16}
REUSING = USUAL | {TRIM_THRESHOLD: 2**31 - 1, MMAP_MAX: 0}
SLACK = 2**29  # bytes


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


class HeapWatch:
    """Gives freed memory back once the process has grown by half since a step.

    glibc may not put an aligned tensor in the hole left by one of the same size, so a heap that is
    kept can grow at every step.
    """

    def __init__(self) -> None:
        self._process, self._limit = psutil.Process(), 0

    def after_step(self) -> None:
        resident = self._process.memory_info().rss
        if not self._limit:
            self._limit = resident + max(resident // 2, SLACK)
        elif resident > self._limit:
            release_freed_memory()
            self._limit = 0
