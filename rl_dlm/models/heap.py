"""Hands freed memory back to the system."""

import ctypes
import platform

GLIBC = platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """Releases freed memory, which glibc keeps resident and seldom reuses if it lies between living allocations."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
