"""The sandbox's main process. For each job it forks a judge and a program, enforces the timeout, and cleans up.

It never reads a job itself, so the memory that a program inherits holds no test. A program cannot trace it or the
judge, and so can open neither their memory nor their descriptors.
"""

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

from . import kernel, landlock, usage
from .judge import Judge
from .program import Program, warm_up
from .supervisor import supervise

_WALL_TIME_FACTOR = 4  # in timeouts: the limit on a job's wall time, waits for a core included
_DISK_CHECK_SECONDS = 0.05
_OVER_DISK_LIMIT = {"verdict": "failed", "detail": "its files are over the scratch limit"}
_PRELOADED = ("bisect", "copy", "heapq", "itertools", "string")


def main(settings: dict[str, Any]) -> None:
    sys.path += settings["packages"]
    sys.argv = ["program.py"]
    site.setquit()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a namespace's first process gets only the signals that it handles
    _prepare(settings)
    for name in _PRELOADED:
        importlib.import_module(name)
    warm_up()
    gc.freeze()  # a collection in a forked process would copy every page that it visits
    fresh = _persistent_state(settings)
    os.write(1, b"\n")
    requests = select.poll()
    requests.register(0, select.POLLIN)
    while not requests.poll()[0][1] & select.POLLHUP:
        reply = _run_job(settings)
        if _persistent_state(settings) != fresh:
            reply = (reply if _within_disk_limit(settings, is_running=False) else _OVER_DISK_LIMIT) | {"last": True}
        os.write(1, json.dumps(reply).encode() + b"\n")


def _prepare(settings: dict[str, Any]) -> None:
    """Gives up privileges, and sets up what every job of this worker inherits."""
    scratch, has_landlock = settings["scratch"], settings["sandbox"] == "landlock"
    needed = [os.__file__, __file__, sys.path[-1], str(Path(scratch[0]).parent.parent)]
    try:
        kernel.drop_privileges(settings["sandbox"], needed)
    except PermissionError:
        sys.exit("root needs the capabilities SETUID and SETGID to give itself up. Add them, or be another user.")
    kernel.prctl(kernel.SET_NO_NEW_PRIVS, 1)
    _lower_limit(resource.RLIMIT_NOFILE, 256)
    _lower_limit(resource.RLIMIT_CORE, 0)
    # Landlock forbids tracing by itself, and the supervisor must be able to read a caller's memory.
    kernel.prctl(kernel.SET_DUMPABLE, has_landlock)
    if settings["sandbox"] != "bubblewrap":
        for folder in scratch:
            Path(folder).mkdir(0o700)
    os.chdir(scratch[0])
    if has_landlock:
        settings["ruleset"] = landlock.make_ruleset(settings["landlock_abi"], settings["readable"], scratch[0])
        supervise(settings["landlock_abi"], settings["processes"], *scratch)
        if sys.version_info >= (3, 14):  # its default, a fork server, listens on a socket
            importlib.import_module("multiprocessing").set_start_method("fork")
    kernel.prctl(kernel.SET_CHILD_SUBREAPER, 1)


def _persistent_state(settings: dict[str, Any]) -> list[Any]:
    """Snapshots the state that can outlive a program. If it changes, this worker is replaced before the next job."""
    state: list[Any] = []
    if settings["sandbox"] != "landlock":  # its filter keeps a program from changing these
        state += [resource.getrlimit(limit) for limit in range(resource.RLIMIT_RTTIME + 1)]
        state += [os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), os.sched_getscheduler(0)]
    try:
        # pathlib would touch many pages, and each is a fault after a fork.
        state += [(os.stat(folder).st_ctime_ns, os.listdir(folder)) for folder in settings["scratch"]]  # noqa: PTH116, PTH208
        if os.getpid() == 1:
            state += [path.read_bytes() for path in sorted(Path("/proc/sysvipc").glob("*"))]
    except OSError:
        state.append(object())
    return state


def _run_job(settings: dict[str, Any]) -> dict[str, Any]:
    limit = settings["output_mb"] << 20
    (program_reads, judge_writes), (judge_reads, program_writes), (result, verdict) = os.pipe(), os.pipe(), os.pipe()
    printed = kernel.memory_file("stdout")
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
    reply = _wait(result, [program, judge], settings)
    os.close(result)
    _kill_children([program, judge], lead_groups=settings["sandbox"] != "landlock")
    return reply


def _judge(settings: dict[str, Any], judge: Judge) -> NoReturn:
    try:
        job = json.loads(sys.stdin.buffer.readline())
        _confine(settings, os.open(os.devnull, os.O_WRONLY))
        judge.run(job)
    finally:
        os._exit(1)


def _become_program(settings: dict[str, Any], printed: int) -> None:
    _confine(settings, printed)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _lower_limit(resource.RLIMIT_FSIZE, settings["output_mb"] << 20)
    if settings["sandbox"] != "landlock":  # there the supervisor counts the processes
        os.setsid()
        kernel.prctl(kernel.SET_DUMPABLE, 1)
        # The limit counts all of a user's tasks: this worker and the judge, and without a namespace any others.
        others = 2 if settings["sandbox"] == "bubblewrap" else _tasks_of_this_user() - 1
        _lower_limit(resource.RLIMIT_NPROC, max(others, 2) + settings["processes"])


def _confine(settings: dict[str, Any], stdout: int) -> None:
    kernel.prctl(kernel.SET_PDEATHSIG, signal.SIGKILL)
    if settings["sandbox"] == "landlock":
        landlock.enter(settings["ruleset"])
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (kernel.memory_file("stderr"), 2)):
        os.dup2(source, target)
        os.close(source)
    _lower_limit(resource.RLIMIT_AS, settings["memory_mb"] << 20)
    _lower_limit(resource.RLIMIT_CPU, math.ceil(settings["timeout"] * _WALL_TIME_FACTOR))


def _lower_limit(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))


def _wait(result: int, children: list[int], settings: dict[str, Any]) -> dict[str, Any]:
    """Waits for the judge's verdict. Time queued for a core is not counted, so a busy machine fails no right answer."""
    start, timeout = time.monotonic(), settings["timeout"]
    left, reply = timeout, b""
    events = select.poll()
    events.register(result, select.POLLIN)
    events.register(0, 0)  # only its closing: the grader has gone
    while left > 0:
        if ready := dict(events.poll(_DISK_CHECK_SECONDS * 1000)):
            reply += (part := os.read(result, 65536) if result in ready else b"")
            if reply.endswith(b"\n"):
                return json.loads(reply)
            if not part:
                return {"verdict": "failed", "detail": "the tests did not finish"}
        if not _within_disk_limit(settings, is_running=True):
            return _OVER_DISK_LIMIT
        elapsed = time.monotonic() - start
        left = min(timeout + sum(map(_seconds_queued, children)), _WALL_TIME_FACTOR * timeout) - elapsed
    return {"verdict": "failed", "detail": "timeout"}


def _within_disk_limit(settings: dict[str, Any], is_running: bool) -> bool:
    if settings["sandbox"] != "landlock":
        return True
    deleted = usage.deleted_bytes(settings["scratch"][0]) if is_running else 0
    return usage.fits(settings["scratch"], settings["scratch_bytes"] - deleted)


def _seconds_queued(process: int) -> float:
    try:
        return int(Path(f"/proc/{process}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _kill_children(children: list[int], lead_groups: bool) -> None:
    """Kills the job's processes, and all that they started. Orphans become this worker's children."""
    while True:
        groups = [-child for child in children] if lead_groups else []
        for child in [-1] if os.getpid() == 1 else [*groups, *children]:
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
