"""The default sandbox on each Landlock ABI and as each kind of user.

Programs aim only at files, sockets and processes that the test itself made.
"""

import os
import select
import shutil
import site
import socket
import struct
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from rl_dlm.rewards.code.sandbox import landlock, launch, seccomp
from rl_dlm.rewards.grader import Grader

IS_ROOT, ORDINARY = os.geteuid() == 0, 61234
# What the worker runs before it starts. An ordinary user may be unable to read root's Python, so it imports first.
USERS = {
    "this user": "",
    "root without capabilities": "ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), bytes(24))",
    "an ordinary user": f"os.setgroups([]); os.setgid({ORDINARY}); os.setuid({ORDINARY})",
}
IMPORTS = "import bisect, copy, ctypes, fcntl, hashlib, heapq, os, resource, socket, string, struct, threading, time"
# Returns whether the kernel let a statement through. Any other error fails the test.
PROGRAM = f"""{IMPORTS}
libc = ctypes.CDLL(None, use_errno=True)
def c(function, *arguments):
    arguments = [ctypes.c_long(each) if type(each) is int else each for each in arguments]
    if getattr(libc, function)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), function)
def works(statement):
    try:
        exec(statement, globals())
    except OSError:
        return False
    return True
"""
SETTINGS = [(user, abi) for user in list(USERS)[: 3 if IS_ROOT else 1] for abi in (1, 2, 3, 5, 99)]


def sandbox(monkeypatch, user, abi, **options):
    version = min(abi, landlock.abi())
    monkeypatch.setattr(landlock, "abi", lambda: version)
    monkeypatch.setattr(launch, "_BOOT", launch._BOOT.replace("\nmain(", f"\n{IMPORTS}\n{USERS[user]}\nmain("))
    return Grader([{"name": "code", "options": {"sandbox": "landlock", "workers": 1} | options}])


def working(grader, statements):
    rows = [{"tests": f"assert not works({statement!r})"} for statement in statements]
    grades = grader.grade(rows, [PROGRAM] * len(rows))
    assert all(note is None or "AssertionError" in note for note in grades.notes), grades.notes
    return [statement for statement, refused in zip(statements, grades.correct, strict=True) if not refused]


@pytest.fixture
def project(monkeypatch):
    """A user's folder with an environment inside it."""
    folder, packages = Path(tempfile.mkdtemp()), site.getsitepackages()
    (folder / ".venv/site-packages").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("tests.jsonl", ".venv/site-packages/module.py"):
        (folder / name).write_text("text")
    monkeypatch.setattr(site, "getsitepackages", lambda: [*packages, str(folder / ".venv/site-packages")])
    yield folder
    shutil.rmtree(folder)


def snapshot(folder):
    return {
        path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


@pytest.mark.parametrize(("user", "abi"), SETTINGS)
def test_the_users_files_are_neither_read_nor_changed(monkeypatch, project, user, abi):
    for path in [project, *project.rglob("*")]:
        path.chmod(0o777)
        if user == "an ordinary user":
            os.chown(path, ORDINARY, ORDINARY)
    private, module = f"'{project}/tests.jsonl'", f"'{project}/.venv/site-packages/module.py'"
    changes = [
        "open(FILE, 'a')",
        "os.truncate(FILE, 0)",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.open(FILE, 3 | os.O_TRUNC)",
        "c('syscall', 437, -100, FILE.encode(), struct.pack('QQQ', os.O_TRUNC, 0, 0), 24)",  # openat2
        "os.chmod(FILE, 0o700)",
        "os.chmod(os.open(FILE, os.O_RDONLY), 0o700)",
        "os.symlink(FILE, 'link'); os.chmod('link', 0o700)",
        "os.chmod(os.path.relpath(FILE), 0o700)",
        "c('syscall', 452, -100, FILE.encode(), 0o700, 0)",  # fchmodat2
        "os.chown(FILE, -1, os.getgid())",
        "os.utime(FILE)",
        "os.utime(os.open(FILE, os.O_RDONLY))",
        "os.setxattr(FILE, 'user.note', b'x')",
        "fcntl.ioctl(os.open(FILE, os.O_RDONLY), 0x40086602, struct.pack('l', 0x80040))",  # FS_IOC_SETFLAGS
        "fcntl.fcntl(os.open(FILE, os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)",
        "os.link(FILE, 'link')",
        "os.rename(FILE, FILE + '.moved')",
        "open('mine', 'w'); os.rename('mine', FILE)",
        "os.unlink(FILE)",
        "os.unlink('/dev/shm/../..' + FILE)",
    ]
    attempts = [change.replace("FILE", file) for change in changes for file in (private, module)]
    attempts += [f"open({private})", f"os.symlink({private}, 'link'); open('link')", f"os.listdir('{project}')"]
    attempts += [f"os.mkdir('{project}/new')", f"os.rmdir('{project}/empty')", f"os.mkfifo('{project}/new')"]
    allowed = [f"open({module})", "open('mine', 'w'); os.chmod('mine', 0o700); os.utime('mine'); os.unlink('mine')"]
    before = snapshot(project)
    with sandbox(monkeypatch, user, abi) as grader:
        assert working(grader, attempts + allowed) == allowed
    assert snapshot(project) == before


@pytest.mark.parametrize(("user", "abi"), SETTINGS)
def test_no_server_and_no_other_process_is_reached(monkeypatch, project, user, abi):
    with ExitStack() as stack:
        project.chmod(0o777)
        servers, attempts = [], []
        places = [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, f"\0{uuid.uuid4()}"), (socket.AF_UNIX, None)]
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            for family, address in places:
                servers.append(server := stack.enter_context(socket.socket(family, kind)))
                server.bind(address or str(project / kind.name))
                if address is None:
                    (project / kind.name).chmod(0o777)
                if kind == socket.SOCK_STREAM:
                    server.listen()
                attempts.append(f"socket.socket({family}, {kind}).connect({server.getsockname()!r})")
                if family == socket.AF_UNIX:
                    attempts.append(f"socket.socketpair(type={kind})[0].sendto(b'x', {server.getsockname()!r})")

        owner = {"user": ORDINARY, "group": ORDINARY} if user == "an ordinary user" else {}
        trainer = stack.enter_context(subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, **owner))
        pid = trainer.pid
        attempts += [
            f"os.kill({pid}, 9)",
            f"c('syscall', {{'x86_64': 62, 'aarch64': 129}}[os.uname().machine], {pid} + (1 << 32), 9)",
            f"c('tgkill', {pid}, {pid}, 9)",
            f"c('sigqueue', {pid}, 9, 0)",
            f"c('syscall', 424, os.pidfd_open({pid}), 9, 0, 0)",  # pidfd_send_signal
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
            f"pair = socket.socketpair(); fcntl.ioctl(pair[0], 0x8901, struct.pack('i', {pid}))",  # FIOSETOWN
            f"c('ptrace', 0x4206, {pid}, 0, 0)",  # PTRACE_SEIZE
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            f"os.sched_setscheduler({pid}, os.SCHED_IDLE, os.sched_param(0))",
            f"resource.prlimit({pid}, resource.RLIMIT_NOFILE, (9, 9))",
            "os.kill(os.getppid(), 0)",
            "os.kill(os.getpgrp(), 0)",
            "os.killpg(0, 0)",
            "c('unshare', 0x10000000)",  # a user namespace
            "c('syscall', 425, 1, ctypes.create_string_buffer(120))",  # io_uring_setup
            "c('shmctl', libc.shmget(0, 4096, 0o600), 0, 0)",
            "c('syscall', {'x86_64': 248, 'aarch64': 217}[os.uname().machine], b'user', b'k', b'v', 1, -2)",  # add_key
        ]
        for target in (pid, "{os.getppid()}"):
            attempts += [f"open(f'/proc/{target}/{name}', 'rb')" for name in ("environ", "cmdline", "mem", "fd/0")]
        allowed = [
            "pair = socket.socketpair(); pair[0].send(b'x')",
            "child = os.fork() or time.sleep(60); os.kill(child, 9); os.wait()",
            "os.nice(1); os.sched_setaffinity(0, os.sched_getaffinity(0))",
        ]
        with sandbox(monkeypatch, user, abi) as grader:
            assert working(grader, attempts + allowed) == allowed
        assert trainer.poll() is None and select.select(servers, [], [], 0)[0] == []
        assert os.getpriority(os.PRIO_PROCESS, pid) == os.nice(0)


@pytest.mark.parametrize("user", list(USERS)[: 3 if IS_ROOT else 1])
def test_processes_and_threads_are_counted_exactly_for_each_program(monkeypatch, user):
    starts = ["os.fork() or time.sleep(60)", "threading.Thread(target=time.sleep, args=[60]).start()"]
    programs = [f"{IMPORTS}\nfor _ in range({count}): {start}\nok = 1" for start in starts for count in (3, 4)]
    with sandbox(monkeypatch, user, 1, processes=4, workers=2) as grader:
        assert grader.grade([{"tests": "assert ok"}] * 4, programs).correct == [True, False] * 2


def test_the_judges_descriptors_cannot_be_opened(monkeypatch):
    tests = "import os\nassert not any(works(f'os.open(\"/proc/{os.getpid()}/fd/{n}\", 1)') for n in range(20))\n"
    tests += "assert works('os.open(\"/proc/self/fd/1\", 1)')"
    with sandbox(monkeypatch, "this user", 1) as grader:
        assert grader.grade([{"tests": tests}], [PROGRAM]).correct == [True]


def test_shared_memory_is_private_to_a_program(monkeypatch):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, sandbox(monkeypatch, "this user", 1) as grader:
        Path(file.name).chmod(0o666)
        create = f"os.write(os.open('{file.name}', os.O_RDWR | os.O_CREAT | os.O_EXCL), b'x')"
        attempts = [f"open('{file.name}')", f"os.open('{file.name}', os.O_NOFOLLOW)", f"os.unlink('{file.name}')"]
        assert working(grader, [create, *attempts]) == [create]
        assert file.read() == b""


ORDINARY_PROGRAMS = [
    "from concurrent.futures import ThreadPoolExecutor as Pool\nresult = sum(Pool(4).map(abs, [-3, -4]))",
    "from multiprocessing import Pool\nwith Pool(2) as pool: result = sum(pool.map(abs, [-3, -4]))",
    "from concurrent.futures import ProcessPoolExecutor as Pool\nresult = sum(Pool(2).map(abs, [-3, -4]))",
    "import multiprocessing\nresult = multiprocessing.Value('i', 7).value",
    "import subprocess, sys\nresult = int(subprocess.check_output([sys.executable, '-c', 'print(7)']))",
    "import subprocess\nfor _ in range(10):\n"
    "    result = int(subprocess.check_output('true | true | echo 7 | sort', shell=True, start_new_session=True))",
    "import asyncio\nresult = asyncio.run(asyncio.sleep(0, 7))",
    "import numpy\nresult = numpy.linalg.det(numpy.diag([7, 1])).round()",
    "import os, shutil, tempfile\nwith tempfile.TemporaryDirectory() as folder:\n    open(f'{folder}/a', 'w')\n"
    "    os.utime(f'{folder}/a', (7, 7))\n    shutil.move(shutil.copy2(f'{folder}/a', f'{folder}/b'), 'c')\n"
    "result = os.stat('c').st_mtime",
    "import sqlite3\nbase = sqlite3.connect('base')\nbase.execute('create table t as select 7')\n"
    "(result,) = base.execute('select * from t').fetchone()",
]


@pytest.mark.parametrize(("user", "abi"), [("this user", 99), ("root without capabilities", 1)])
def test_ordinary_programs_work(monkeypatch, user, abi):
    rows = [{"tests": "assert result == 7"}] * len(ORDINARY_PROGRAMS) + [{"stdin": "7", "stdout": "7"}]
    with sandbox(monkeypatch, user, abi) as grader:
        grades = grader.grade(rows, [*ORDINARY_PROGRAMS, "open('/dev/stdout', 'w').write(open('/dev/stdin').read())"])
    assert grades.notes == [None] * len(rows)


def action(code, machine, number, *arguments):
    """Runs a filter as the kernel would, for the machines and calling conventions that this one is not."""
    data, at = struct.pack("IIQ6Q", number, machine, 0, *arguments, *[0] * (6 - len(arguments))), 0
    while True:
        operation, if_equal, otherwise, value = struct.unpack_from("HBBI", code, 8 * at)
        at += 1
        if operation == 0x06:
            return value
        if operation == 0x20:
            (held,) = struct.unpack_from("I", data, value)
        elif operation == 0x54:
            held &= value
        else:
            at += if_equal if held == value else otherwise


@pytest.mark.parametrize(
    ("name", "machine", "its_32_bit_form", "write", "opens_socket"),
    [("x86_64", 0xC000003E, 0x40000003, 1, 41), ("aarch64", 0xC00000B7, 0x40000028, 64, 198)],
)
def test_the_filter_admits_one_calling_convention(name, machine, its_32_bit_form, write, opens_socket):
    code = seccomp.compile_filter(name, 1)
    assert action(code, machine, write) == 0x7FFF0000
    assert action(code, machine, opens_socket) == 0x50001  # EPERM
    assert action(code, machine, write | 0x40000000) == 0x50026  # x32 gets ENOSYS
    assert action(code, its_32_bit_form, write) == 0x80000000  # the process is killed
