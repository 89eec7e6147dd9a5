"""Handing freed memory back to the system."""

import ctypes
import platform

GLIBC = platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """glibc keeps freed tensors resident, and seldom reuses those that lie between small, living allocations."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
