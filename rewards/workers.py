"""A pool of worker processes that exchange JSON lines, and are killed on a timeout. Any thread may use it."""

import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from rl_dlm.errors import RewardError

_START_SECONDS = 120.0
_SLOW_SECONDS = 0.5  # a job this old no longer counts towards the pool's size, so that it delays no other
_MAX_SLOW = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """A process that prints one line when it is ready, and then a JSON object for each line that it reads.

    A reply with `"last": true` asks for the worker to be replaced.
    """

    def __init__(self, command: Sequence[str], cleanup: Callable[[], None] = lambda: None, **popen: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Its own session keeps Ctrl-C from it, and lets one signal end all that it started.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, start_new_session=True, **popen
        )
        self.close = weakref.finalize(self, _kill, self._process, self._log, cleanup, os.getpid())
        self._ready = False

    def wait_until_ready(self) -> None:
        if not self._ready:
            try:
                self._read(_START_SECONDS)
            except (EOFError, TimeoutError):
                self._log.seek(0)
                reason = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                self.close()
                raise RewardError(f"A grading process did not start: {reason or 'it gave no reason'}") from None
            self._ready = True

    def ask(self, request: Any, timeout: float) -> Any:
        """Sends a request and returns the reply. Raises TimeoutError if it is late, and EOFError if the worker dies."""
        assert self._process.stdin
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:
            raise EOFError from None
        return json.loads(self._read(timeout))

    def alive(self) -> bool:
        return self._process.poll() is None

    def _read(self, timeout: float) -> bytes:
        assert self._process.stdout
        deadline, line, poll = time.monotonic() + timeout, b"", select.poll()
        poll.register(self._process.stdout)
        while not line.endswith(b"\n"):
            if not poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
                raise TimeoutError
            if not (chunk := os.read(self._process.stdout.fileno(), 65536)):
                raise EOFError
            line += chunk
        return line


def _kill(process: subprocess.Popen[bytes], log: IO[bytes], cleanup: Callable[[], None], owner: int) -> None:
    if os.getpid() != owner:  # a forked copy, such as a data loader
        return
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(BrokenPipeError), process, log:
        pass
    cleanup()


class Pool:
    """Runs requests `size` at a time, on workers that start when needed and are kept."""

    def __init__(self, start_worker: Callable[[], Worker], size: int) -> None:
        self._start_worker, self._size = start_worker, size
        self._idle: deque[Worker] = deque()
        self._all: weakref.WeakSet[Worker] = weakref.WeakSet()

    def map(self, requests: Sequence[Any], timeout: float) -> list[Any]:
        """Returns a reply for each request, or None where the worker died or had to be killed."""
        replies: list[Any] = [None] * len(requests)
        waiting = deque(range(len(requests)))
        errors: list[Exception] = []
        began: dict[int, float] = {}  # when each thread's current request began
        changed = threading.Event()

        def fast_jobs() -> int:
            return sum(time.monotonic() - start < _SLOW_SECONDS for start in list(began.values()))

        def work(thread: int) -> None:
            try:
                while True:
                    try:
                        index = waiting.popleft()
                    except IndexError:
                        return
                    began[thread] = time.monotonic()
                    replies[index] = self._ask(requests[index], timeout, thread, began)
                    if fast_jobs() > self._size:
                        return
            except Exception as error:
                errors.append(error)
                waiting.clear()
            finally:
                del began[thread]
                changed.set()

        threads = 0
        try:
            while waiting or began:
                for _ in range(min(len(waiting), self._size - fast_jobs(), self._size + _MAX_SLOW - len(began))):
                    threads += 1
                    began[threads] = time.monotonic()
                    threading.Thread(target=work, args=(threads,), daemon=True).start()
                changed.wait(_SLOW_SECONDS / 5)
                changed.clear()
        finally:
            waiting.clear()
        with suppress(IndexError):
            while len(self._idle) > self._size:
                self._idle.popleft().close()
        if errors:
            raise errors[0]
        return replies

    def _ask(self, request: Any, timeout: float, thread: int, began: dict[int, float]) -> Any:
        began[thread] = float("inf")  # start-up does not count towards _SLOW_SECONDS
        worker = self._take()
        worker.wait_until_ready()
        began[thread] = time.monotonic()
        try:
            reply = worker.ask(request, timeout)
        except (TimeoutError, EOFError):
            worker.close()
            return None
        if reply.get("last"):
            worker.close()
        else:
            self._idle.append(worker)
        return reply

    def _take(self) -> Worker:
        with suppress(IndexError):
            while not (worker := self._idle.pop()).alive():
                worker.close()
            return worker
        worker = self._start_worker()
        self._all.add(worker)
        return worker

    def close(self) -> None:
        self._idle.clear()
        for worker in list(self._all):
            worker.close()
