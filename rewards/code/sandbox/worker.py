"""The sandbox's main process. For each job it forks a judge and a program, enforces the timeout, and cleans up.

It never reads a job itself, so the memory that a program inherits holds no test. It forbids tracing, and the judge
inherits that, so a program can open neither their memory nor their descriptors.
"""

import ctypes
import gc
import importlib
import json
import math
import os
import resource
import select
import signal
import site
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .judge import Judge
from .program import Program

_WALL_TIME_FACTOR = 4  # in timeouts: the limit on a job's wall time, waits for a core included

_PRELOADED = ("bisect", "copy", "hashlib", "heapq", "itertools", "string")
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_KEEPCAPS, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 8, 36, 38
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH, _CAPABILITY_VERSION_3 = 1, 2, 0x20080522
_SPARE_IDS, _NOBODY = 0x7000_0000, 65534
_libc = ctypes.CDLL(None, use_errno=True)


def main(settings: dict[str, Any]) -> None:
    sys.path += settings["packages"]
    sys.argv = ["program.py"]
    site.setquit()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a namespace's first process gets only the signals that it handles
    if os.geteuid() == 0:
        try:
            _drop_root(settings["isolated"])
        except PermissionError:
            sys.exit("root needs the capabilities SETUID and SETGID to give itself up. Add them, or be another user.")
    for option, value in ((_PR_SET_DUMPABLE, 0), (_PR_SET_CHILD_SUBREAPER, 1), (_PR_SET_NO_NEW_PRIVS, 1)):
        _prctl(option, value)
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection in a forked process would copy every page that it visits
    fresh = _persistent_state(settings["scratch"])
    os.write(1, b"\n")
    requests = select.poll()
    requests.register(0, select.POLLIN)
    while not requests.poll()[0][1] & select.POLLHUP:
        reply = _run_job(settings)
        reply["last"] = _persistent_state(settings["scratch"]) != fresh
        os.write(1, json.dumps(reply).encode() + b"\n")


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _drop_root(isolated: bool) -> None:
    """Switches to an unused user id, since the process limit exempts root and counts all of a user's processes."""
    _prctl(_PR_SET_KEEPCAPS, int(not isolated))
    with suppress(PermissionError):
        os.setgroups([])
    user = _SPARE_IDS + int.from_bytes(os.urandom(3))
    try:
        os.setresgid(user, user, user)
    except OSError:  # a container that maps few ids
        user = _NOBODY
        os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    if not isolated:
        # Python may live in root's home. Only then keep the weakest capability that reads it.
        capabilities = [0] if os.access(os.__file__, os.R_OK) and os.access(sys.path[-1], os.R_OK) else []
        for capability in [*capabilities, 1 << _CAP_DAC_READ_SEARCH, 1 << _CAP_DAC_OVERRIDE, 0]:
            header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3), (ctypes.c_uint32 * 6)(capability, capability)
            if _libc.capset(header, sets) == 0:
                break


def _persistent_state(scratch: list[str]) -> list[Any]:
    """Snapshots the state that can outlive a program. If it changes, this worker is replaced before the next job."""
    state: list[Any] = [resource.getrlimit(limit) for limit in range(resource.RLIMIT_RTTIME + 1)]
    state += [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), os.sched_getscheduler(0)]
    try:
        state += [(Path(folder).stat().st_ctime_ns, list(Path(folder).iterdir())) for folder in scratch]
        if os.getpid() == 1:
            state += [path.read_bytes() for path in sorted(Path("/proc/sysvipc").glob("*"))]
    except OSError:
        state.append(object())
    return state


def _run_job(settings: dict[str, Any]) -> dict[str, Any]:
    limit = settings["output_mb"] << 20
    (program_reads, judge_writes), (judge_reads, program_writes), (result, verdict) = os.pipe(), os.pipe(), os.pipe()
    printed = os.memfd_create("stdout")
    if (program := os.fork()) == 0:
        for descriptor in (judge_reads, judge_writes, result, verdict):
            os.close(descriptor)
        _become_program(settings, printed)
        Program(program_reads, program_writes, sys.maxsize).run()
    os.close(program_reads)
    os.close(program_writes)
    if (judge := os.fork()) == 0:
        _judge(settings, Judge(judge_reads, judge_writes, limit, printed, verdict))
    for descriptor in (judge_reads, judge_writes, verdict, printed):
        os.close(descriptor)
    reply = _wait(result, [program, judge], settings["timeout"])
    os.close(result)
    _kill_children([program, judge])
    return reply


def _judge(settings: dict[str, Any], judge: Judge) -> NoReturn:
    try:
        job = json.loads(sys.stdin.buffer.readline())
        _confine(settings, os.open(os.devnull, os.O_WRONLY))
        judge.run(job)
    finally:
        os._exit(1)


def _become_program(settings: dict[str, Any], printed: int) -> None:
    os.setsid()
    _confine(settings, printed)
    _prctl(_PR_SET_DUMPABLE, 1)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # The limit counts all of a user's tasks: this worker and the judge, and without a namespace any others.
    others = 2 if settings["isolated"] else _tasks_of_this_user() - 1
    _lower_limit(resource.RLIMIT_NPROC, max(others, 2) + settings["processes"])
    _lower_limit(resource.RLIMIT_FSIZE, settings["output_mb"] << 20)


def _confine(settings: dict[str, Any], stdout: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (os.memfd_create("stderr"), 2)):
        os.dup2(source, target)
        os.close(source)
    _lower_limit(resource.RLIMIT_AS, settings["memory_mb"] << 20)
    _lower_limit(resource.RLIMIT_CPU, math.ceil(settings["timeout"] * _WALL_TIME_FACTOR))
    _lower_limit(resource.RLIMIT_NOFILE, 256)
    _lower_limit(resource.RLIMIT_CORE, 0)


def _lower_limit(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))


def _wait(result: int, children: list[int], timeout: float) -> dict[str, Any]:
    """Waits for the judge's verdict. Time queued for a core is not counted, so a busy machine fails no right answer."""
    start, left = time.monotonic(), timeout
    events = select.poll()
    events.register(result, select.POLLIN)
    events.register(0, 0)  # only its closing: the grader has gone
    while left > 0:
        if ready := dict(events.poll(max(left, 0.02) * 1000)):
            reply = os.read(result, 4096) if result in ready else b""
            return json.loads(reply) if reply else {"verdict": "failed", "detail": "the tests did not finish"}
        elapsed = time.monotonic() - start
        left = min(timeout + sum(map(_seconds_queued, children)), _WALL_TIME_FACTOR * timeout) - elapsed
    return {"verdict": "failed", "detail": "timeout"}


def _seconds_queued(process: int) -> float:
    try:
        return int(Path(f"/proc/{process}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _kill_children(children: list[int]) -> None:
    """Kills the job's processes, and all that they started. Orphans become this worker's children."""
    while True:
        for child in [-1] if os.getpid() == 1 else [*(-child for child in children), *children]:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)  # -1 is everything else in the sandbox's own namespace
        try:
            for child in children:
                os.waitpid(child, 0)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        children = [int(status["Pid"]) for status in _processes() if int(status["PPid"]) == os.getpid()]


def _tasks_of_this_user() -> int:
    return sum(int(status["Threads"]) for status in _processes() if int(status["Uid"].split()[0]) == os.getuid())


def _processes() -> list[dict[str, str]]:
    found = []
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            with suppress(OSError):
                lines = (folder / "status").read_bytes().decode(errors="replace").split("\n")
                found.append(dict(line.partition(":")[::2] for line in lines))
    return found
