"""What glibc does with freed memory. Other C libraries are left as they are.

By itself it hands each large block back to the system, and the next tensor pays a page fault for every 4 KiB.
Blocks that it holds on to, it often fails to find again for a tensor, so they pile up.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
REUSING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Settings cannot be read back. These are where glibc's own come to rest, once it has seen large blocks.
USUAL = {M_MMAP_MAX: 2**16, M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25}
USERS_SETTINGS = {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"}

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reusing_blocks() -> Iterator[None]:
    """Freed blocks of any size stay in the process. A `Trimmer` must keep them from piling up.

    Blocks of 64 MiB or more stay only in glibc's main arena. The main thread leaves that once an allocation fails.
    """
    _configure(REUSING)
    try:
        yield
    finally:
        _configure(USUAL)


def _configure(settings: dict[int, int]) -> None:
    if _glibc and USERS_SETTINGS.isdisjoint(os.environ):
        for option, value in settings.items():
            _glibc.mallopt(option, value)


def trim() -> None:
    """Gives all freed blocks back to the system."""
    if _glibc:
        _glibc.malloc_trim(0)


class Trimmer:
    """Trims whenever the process has grown by `most` bytes."""

    def __init__(self, most: float) -> None:
        self._most, self._least = most, _resident()

    def check(self) -> None:
        self._least = min(self._least, resident := _resident())
        if resident - self._least > self._most:
            trim()
            self._least = _resident()


def _resident() -> int:
    return psutil.Process().memory_info().rss
