"""Decides when glibc hands freed memory back to the system."""

import ctypes
import platform

GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
LARGEST_IN_HEAP = 2**25  # bytes: glibc maps a larger allocation by itself


def keep_heap() -> None:
    """Keeps freed memory for the next pass. A CPU would otherwise fault each page of its activations in again."""
    if GLIBC:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def trim_heap() -> None:
    """Releases freed memory, which glibc keeps resident and seldom reuses if it lies between living allocations."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
