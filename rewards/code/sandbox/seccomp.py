"""The filter on system calls: https://docs.kernel.org/userspace-api/seccomp_filter.html

It allows a fixed list, and covers what Landlock's first ABI does not: sockets, signals, truncation and file attributes.
Any other call fails with ENOSYS, on which the C library falls back to an older one.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
import termios

from .kernel import SET_CHILD_SUBREAPER, SET_PDEATHSIG, call
from .syscalls import ALLOWED, MACHINES, RULED, numbers

_ALLOW, _SUPERVISE, _FAIL, _KILL = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000, 0x8000_0000
_REFUSE = _FAIL | errno.EPERM
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1, 8, 32
_WHOLE = 0xFFFF_FFFF
_NAMESPACES_OR_PARENT = 0x7E02_8000  # flags of clone
# Copies, flags, locks, pipe sizes and seals. F_SETOWN, leases and F_NOTIFY would send signals.
_FCNTL = (*range(8), 36, 37, 38, *range(1030, 1035))
_IOCTL = (termios.TCGETS, termios.FIONREAD, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)
_PRCTL = (SET_PDEATHSIG, SET_CHILD_SUBREAPER, 15, 16, 23)  # and PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ

Rule = tuple[int, *tuple[tuple[int, int, int], ...]]
"""An action, and its conditions as (index, mask, value): the masked low 32 bits of that argument have that value."""


def _one_of(index: int, values: tuple[int, ...], otherwise: int = _REFUSE) -> list[Rule]:
    return [*((_ALLOW, (index, _WHOLE, value)) for value in values), (otherwise,)]


def _opening(flags: int) -> list[Rule]:
    return [
        # Landlock checks no right for access mode 3, and before ABI 3 only reading for O_RDONLY | O_TRUNC.
        (_REFUSE, (flags, 3, 3)),
        (_REFUSE, (flags, 3 | os.O_TRUNC, os.O_TRUNC)),
        (_ALLOW, (flags, os.O_EXCL | os.O_NOFOLLOW, 0)),
        (_SUPERVISE,),  # the C library opens a file in /dev/shm with one of those two
    ]


def _rules(landlock_abi: int) -> dict[str, list[Rule]]:
    """Returns the rules of each call in `RULED`. The first whose conditions hold applies."""
    supervised = ("fork", "vfork", "kill", "tkill", "tgkill", "link", "linkat", "unlink", "unlinkat")
    return {
        **{name: [(_SUPERVISE,)] for name in (*supervised, "chmod", "fchmod", "fchmodat", "utimensat")},
        **{name: [(_FAIL | errno.ENOTSUP,)] for name in ("fallocate", "listxattr", "llistxattr", "flistxattr")},
        # These succeed and do nothing, since the process group is how a program's processes are known.
        **{name: [(_FAIL | 0,)] for name in ("setsid", "setpgid")},
        "clone": [(_SUPERVISE, (0, _NAMESPACES_OR_PARENT, 0)), (_REFUSE,)],
        "rt_sigaction": [(_SUPERVISE, (0, _WHOLE, signal.SIGCHLD)), (_ALLOW,)],
        "open": _opening(1),
        "openat": _opening(2),
        "truncate": [(_ALLOW if landlock_abi >= 3 else _REFUSE,)],
        "fcntl": _one_of(1, _FCNTL),
        "ioctl": _one_of(1, _IOCTL, _FAIL | errno.ENOTTY),
        "prctl": _one_of(0, _PRCTL),
        "prlimit64": _one_of(0, (0,)),
        "sched_setaffinity": _one_of(0, (0,)),
        "setpriority": [(_ALLOW, (0, _WHOLE, os.PRIO_PROCESS), (1, _WHOLE, 0)), (_REFUSE,)],
        # One of a pair of datagram sockets could send to any address.
        "socketpair": [(_ALLOW, (0, _WHOLE, socket.AF_UNIX), (1, 0xF, socket.SOCK_STREAM)), (_REFUSE,)],
        "socket": [(_REFUSE,)],
        "seccomp": [(_REFUSE,)],
    }


def compile_filter(machine: str, landlock_abi: int) -> bytes:
    """Returns the filter as classic BPF. It ends a 32-bit caller, and an x32 call matches no number."""
    rules, code = _rules(landlock_abi), [(_LOAD, 0, 0, _MACHINE), (_JUMP_IF_EQUAL, 1, 0, MACHINES[machine])]
    code += [(_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, _NUMBER)]
    for name, number in numbers(RULED, machine).items():
        body = []
        for action, *conditions in rules[name]:
            for index, (argument, mask, value) in enumerate(conditions, 1):
                body += [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_AND, 0, 0, mask)]
                body.append((_JUMP_IF_EQUAL, 0, 3 * (len(conditions) - index) + 1, value))
            body.append((_RETURN, 0, 0, action))
        code += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    for number in numbers(ALLOWED, machine).values():
        code += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ALLOW)]
    code.append((_RETURN, 0, 0, _FAIL | errno.ENOSYS))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)


def install(landlock_abi: int) -> int:
    """Filters this process and all that it starts. Returns the descriptor on which the supervised calls arrive."""
    machine = os.uname().machine
    code = ctypes.create_string_buffer(compile_filter(machine, landlock_abi))
    program, number = struct.pack("HP", len(code) // 8, ctypes.addressof(code)), numbers(RULED, machine)["seccomp"]
    try:
        return call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE_RECV, program)
    except OSError:  # before Linux 5.19
        return call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER, program)
