"""Limits the files that a process may open, with Landlock: https://docs.kernel.org/userspace-api/landlock.html

Each process that enters a ruleset gets a domain of its own, and cannot trace a process outside that domain.
"""

import os
import stat
import struct
from contextlib import suppress

from .kernel import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_SCOPE_SIGNAL = 2
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_HARDWARE = ("/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu")


def abi() -> int:
    """Returns the version of the kernel's Landlock. Raises OSError if it has none."""
    return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def make_ruleset(version: int, readable: list[str], writable: str) -> int:
    """Returns the descriptor of a ruleset that denies every right of this ABI version on all other paths."""
    handled = (1 << 12 + min(version, 3)) - 1  # ABI 1 has 13 rights, 2 adds moves between folders, and 3 truncation
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNAL if version >= 6 else 0)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    rights = dict.fromkeys([*readable, *_HARDWARE], _EXECUTE | _READ_FILE | _READ_DIR)
    rights |= dict.fromkeys(_DEVICES, _READ_FILE | _WRITE_FILE)
    rights[writable] = handled & ~(_EXECUTE | _MAKE_CHAR | _MAKE_BLOCK)
    for path, allowed in rights.items():
        with suppress(FileNotFoundError, PermissionError):
            target = os.open(path, os.O_PATH)
            if not stat.S_ISDIR(os.fstat(target).st_mode):
                allowed &= ~_READ_DIR
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, target), 0)
            os.close(target)
    return ruleset


def enter(ruleset: int) -> None:
    """Confines this process and all that it starts, and closes the ruleset."""
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
