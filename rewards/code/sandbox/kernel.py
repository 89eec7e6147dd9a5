"""Makes the system calls that Python has no function for, and gives up a process's privileges."""

import ctypes
import os
from contextlib import suppress
from typing import Any

SET_PDEATHSIG, SET_DUMPABLE, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 1, 4, 36, 38
_SET_KEEPCAPS, _CAP_AMBIENT, _CAP_AMBIENT_RAISE = 8, 47, 2
_DAC_OVERRIDE, _DAC_READ_SEARCH, _KILL, _SETGID, _SETUID = 1, 2, 5, 6, 7
_CAPABILITY_VERSION_3, _CLOSE_ON_EXEC = 0x20080522, 1
_SPARE_IDS, _NOBODY = 0x7000_0000, 65534
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Any) -> int:
    """Calls a function of the C library, and raises OSError if it fails."""
    result = getattr(_libc, function)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, first: int, second: int = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def memory_file(name: str) -> int:
    """Returns the descriptor of a new file in memory. conda's Python is built without `os.memfd_create`."""
    return call("memfd_create", name.encode(), _CLOSE_ON_EXEC)


def drop_privileges(sandbox: str, needed: list[str]) -> None:
    """Gives up root and every capability, but for the weakest one without which the `needed` paths cannot be read."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3), (ctypes.c_uint32 * 6)()
    call("capget", header, sets)
    held, kept = {number for number in range(32) if sets[0] >> number & 1}, None
    if os.geteuid() == 0 and sandbox != "landlock":
        _switch_user()  # RLIMIT_NPROC exempts root
    elif os.geteuid() == 0 and held >= {_DAC_OVERRIDE, _KILL, _SETGID, _SETUID}:
        with suppress(OSError):  # Landlock and the filter hold for root too
            _switch_user()
    if not all(os.access(path, os.R_OK) for path in needed):  # Python may live in root's home
        kept = max(held & {_DAC_OVERRIDE, _DAC_READ_SEARCH}, default=None)
    call("capset", header, (ctypes.c_uint32 * 6)(*[1 << kept] * 3) if kept else (ctypes.c_uint32 * 6)())
    if kept and sandbox == "landlock":
        prctl(_CAP_AMBIENT, _CAP_AMBIENT_RAISE, kept)  # so that a subprocess can start Python


def _switch_user() -> None:
    """Switches to an unused user id, which owns no file and no other process."""
    prctl(_SET_KEEPCAPS, 1)
    with suppress(PermissionError):
        os.setgroups([])
    user = _SPARE_IDS + int.from_bytes(os.urandom(3))
    try:
        os.setresgid(user, user, user)
    except OSError:  # a container that maps few ids
        user = _NOBODY
        os.setresgid(user, user, user)
    os.setresuid(user, user, user)
