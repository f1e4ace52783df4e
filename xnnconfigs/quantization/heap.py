"""Gives freed memory back to the system."""

import ctypes
import gc
import platform


def collect() -> None:
    """After a step whose objects refer to each other."""
    gc.collect()
    trim()


def trim() -> None:
    """glibc keeps the gaps between a backward pass's tensors, which add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
