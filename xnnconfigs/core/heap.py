"""When freed memory goes back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

LEAST_MAPPED_BYTES = 2**25
"""glibc maps each tensor of this size anew, so each of its pages faults."""
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Where glibc settles by itself, once it has freed large blocks.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: LEAST_MAPPED_BYTES, _TRIM_THRESHOLD: 2**26}


_is_our_process = False


def allow_tuning() -> None:
    """Lets `reused` change malloc's settings. Only the command calls it, for its own process."""
    global _is_our_process
    _is_our_process = True


def collect() -> None:
    """After a step whose objects refer to each other."""
    gc.collect()
    trim()


def trim() -> None:
    """glibc keeps the gaps between a backward pass's tensors, which add up to gigabytes."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def reused() -> Iterator[None]:
    """Inside, a large tensor takes the memory of a freed one, and not new pages.

    glibc cannot tell its present settings, so this does nothing in a caller's process.
    """
    _configure(_KEEPING)
    try:
        yield
    finally:
        _configure(_USUAL)
        trim()


def _configure(settings: dict[int, int]) -> None:
    if _is_our_process and (libc := _glibc()):
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
