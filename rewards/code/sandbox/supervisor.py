"""The worker's parent under Landlock. It answers the system calls that the filter cannot decide from their arguments.

It counts a program's processes, keeps signals among them, changes attributes of scratch files, and stands in for
/dev/shm. A path in the caller's memory can change after it is read, so no call is let through because of its path:
either Landlock still checks the call, or the supervisor makes it itself.
"""

import ctypes
import errno
import fcntl
import os
import re
import signal
import socket
import struct
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from . import seccomp
from .kernel import call
from .syscalls import RULED, numbers
from .usage import group_members, threads

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _CONTINUE = 0xC050_2100, 0xC018_2101, 0x4018_2103, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _PATH_MAX, _SA_RESTART = -100, 0x100, 4096, 0x1000_0000
_ADDRESSES = 1 << 56  # the top byte of a pointer may be a tag
_SHARED_MEMORY = re.compile(rb"/dev/shm/(?!\.\.?\Z)([^/]+)")


def supervise(landlock_abi: int, processes: int, scratch: str, shared_memory: str) -> None:
    """Forks, and returns in the child under the filter. The parent serves its calls, and ends the group with it."""
    ours, theirs = socket.socketpair()
    signal.signal(signal.SIGCHLD, lambda *_: os.killpg(0, signal.SIGKILL))
    if worker := os.fork():
        try:
            (listener,) = socket.recv_fds(ours, 1, 1)[1]
            Supervisor(listener, worker, processes, scratch, shared_memory).run()
        finally:
            os.killpg(0, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ours, theirs:
        listener = seccomp.install(landlock_abi)
        socket.send_fds(theirs, [b"\n"], [listener])
        os.close(listener)


class Supervisor:
    def __init__(self, listener: int, worker: int, processes: int, scratch: str, shared_memory: str) -> None:
        self._listener, self._worker, self._processes, self._scratch = listener, worker, processes, scratch
        self._shared_memory = os.open(shared_memory, os.O_PATH)
        self._names = {number: name for name, number in numbers(RULED, os.uname().machine).items()}

    def run(self) -> NoReturn:
        while True:
            with suppress(OSError):  # the caller has died, or a signal has interrupted its call
                fcntl.ioctl(self._listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                self._id, self._caller, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                try:
                    result = None if self._caller == self._worker else self._answer(self._names[number], arguments)
                    reply = (0, 0, _CONTINUE) if result is None else (result, 0, 0)
                except OSError as error:
                    reply = (0, -(error.errno or errno.EPERM), 0)
                fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, *reply))

    def _answer(self, name: str, arguments: list[int]) -> int | None:
        """Returns the call's result, or None to let the kernel make the call. Raises OSError to fail it."""
        request: list[Any] = [name, *arguments]
        match request:
            case "clone" | "fork" | "vfork", *_:
                # The supervisor, the worker and the judge are in the group too.
                if sum(len(threads(process)) for process in group_members()) >= self._processes + 3:
                    raise OSError(errno.EAGAIN, "too many processes")
            case "kill" | "tkill" | "tgkill", target, *_:
                target = ctypes.c_int(target).value
                if target <= 0 or target in (os.getpid(), self._worker) or os.getpgid(target) != os.getpgrp():
                    raise PermissionError
            case "rt_sigaction", _, action, *_ if action:
                self._restart_calls(action)
            case "chmod", path, mode, *_:
                return self._change(_AT_FDCWD, path, mode=mode)
            case "fchmod", descriptor, mode, *_:
                return self._change(descriptor, 0, mode=mode)
            case "fchmodat", descriptor, path, mode, *_:
                return self._change(descriptor, path, mode=mode)
            case "utimensat", descriptor, path, times, flags, *_:
                return self._change(descriptor, path, times=times, follow=not flags & _AT_SYMLINK_NOFOLLOW)
            case ("open", path, flags, *_) | ("openat", _, path, flags, *_) if file := self._shared(path):
                return self._open_shared(file, flags)
            case ("link", path, new, *_) | ("linkat", _, path, _, new, *_) if file := self._shared(path):
                os.link(file, self._shared(new), src_dir_fd=self._shared_memory, dst_dir_fd=self._shared_memory)
                return 0
            case ("unlink", path, *_) | ("unlinkat", _, path, *_) if file := self._shared(path):
                os.unlink(file, dir_fd=self._shared_memory)
                return 0
        return None

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self._caller}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address % _ADDRESSES)
        finally:
            os.close(memory)

    def _restart_calls(self, action: int) -> None:
        """Adds SA_RESTART to a handler of SIGCHLD. A shell's fork would otherwise fail if a child ends as it waits."""
        with suppress(OSError, struct.error), open(f"/proc/{self._caller}/mem", "r+b", 0) as memory:  # noqa: PTH123
            handler, flags = struct.unpack("QQ", self._read(action, 16))
            os.pwrite(memory.fileno(), struct.pack("QQ", handler, flags | _SA_RESTART), action % _ADDRESSES)

    def _path(self, address: int) -> bytes:
        return self._read(address, _PATH_MAX).partition(b"\0")[0] if address else b""

    def _shared(self, address: int) -> bytes:
        """Returns the name of the file in /dev/shm that a path names, or nothing if it names another."""
        with suppress(OSError):
            if found := _SHARED_MEMORY.fullmatch(self._path(address)):
                return found[1]
        return b""

    def _open_shared(self, name: bytes, flags: int) -> int:
        """Opens a file of the private /dev/shm, and returns the caller's descriptor of it."""
        file = os.open(name, flags & (3 | os.O_CREAT | os.O_EXCL | os.O_TRUNC), 0o600, dir_fd=self._shared_memory)
        try:
            request = bytearray(struct.pack("QIIII", self._id, 0, file, 0, flags & os.O_CLOEXEC))
            return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)
        finally:
            os.close(file)

    def _change(self, descriptor: int, path: int, mode: int | None = None, times: int = 0, follow: bool = True) -> int:
        """Sets the mode of a file in the scratch folder, or else its times. Landlock checks neither."""
        descriptor, name = ctypes.c_int(descriptor).value, os.fsdecode(self._path(path))
        start = f"/proc/{self._caller}/{'cwd' if descriptor == _AT_FDCWD else f'fd/{descriptor}'}"
        with ExitStack() as stack:
            whole = os.path.join(start, name) if name else start  # noqa: PTH118
            file = os.open(whole, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
            stack.callback(os.close, file)
            pinned = f"/proc/self/fd/{file}"
            if not os.readlink(pinned).startswith(f"{self._scratch}/"):  # noqa: PTH115
                raise PermissionError
            if mode is not None:
                return call("chmod", pinned.encode(), mode & 0o777)
            values = ctypes.create_string_buffer(self._read(times, 32), 32) if times else None
            return call("utimensat", _AT_FDCWD, pinned.encode(), values, 0)
