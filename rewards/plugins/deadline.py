"""Calls a user's function in this process, under a timeout."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import cache
from types import FrameType
from typing import Any

from rl_dlm.background import in_background

_REPEAT_SECONDS = 0.05


class RewardTimeout(BaseException):
    """The call ran out of time. It is not an Exception, so that `except Exception` in the function lets it through."""


def call_with_timeout(function: Callable[[], Any], seconds: float) -> Any:
    """Returns the function's result, or raises RewardTimeout after `seconds`."""
    deadline = time.monotonic() + seconds
    if threading.current_thread() is threading.main_thread():
        return _call_on_main_thread(function, seconds, deadline)
    return _call_on_new_thread(function, deadline)


def start_coroutine(awaitable: Awaitable[Any], seconds: float) -> Callable[[], Any]:
    """Starts a coroutine, and returns a function that waits for its result or raises RewardTimeout."""

    async def run() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would stop the loop
            raise RuntimeError(f"SystemExit({error.code!r})") from error

    loop, deadline = _event_loop(), time.monotonic() + seconds
    future = asyncio.run_coroutine_threadsafe(run(), loop)

    def finish() -> Any:
        try:
            return _result(future, deadline)
        except RewardTimeout:
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            if not answered.wait(1):  # the coroutine blocks without awaiting, so later calls need another loop
                _event_loop.cache_clear()
            raise

    return finish


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that all calls share, since the clients that async rewards keep are bound to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _result(future: Future[Any], deadline: float) -> Any:
    if not wait([future], max(0.0, deadline - time.monotonic())).done and not future.done():
        future.cancel()
        raise RewardTimeout
    return future.result()


def _raise_at_next_line(frame: FrameType | None) -> None:
    """Makes the user's frames, from this one outwards, raise the timeout. Their thread must have tracing on."""

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            raise RewardTimeout
        return trace

    while frame and frame.f_globals is not globals():
        frame.f_trace, frame = trace, frame.f_back


def _call_on_new_thread(function: Callable[[], Any], deadline: float) -> Any:
    """Stops waiting at the deadline, and raises the timeout in the function too, so that it does not spin for ever."""
    threads: list[int] = []

    def call() -> Any:
        threads.append(threading.get_ident())
        sys.settrace(lambda *_: None)
        return function()

    future = in_background(call)
    try:
        return _result(future, deadline)
    finally:
        if threads and not future.done():
            _raise_at_next_line(sys._current_frames().get(threads[0]))


def _call_on_main_thread(function: Callable[[], Any], seconds: float, deadline: float) -> Any:
    """Calls the function without a new thread, because many rewards set SIGALRM timeouts, which fail on any other.

    SIGVTALRM interrupts it. A thread sends that to a function that waits, and a CPU timer to one that holds the GIL.
    """
    running, finished, interrupted, tracer = False, threading.Event(), False, sys.gettrace()

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if not running or time.monotonic() < deadline:
            return
        if interrupted:  # a bare `except` has swallowed the first, so this one is raised in that clause too
            _raise_at_next_line(frame)
            sys.settrace(lambda *_: None)
        interrupted = True
        raise RewardTimeout

    def watch() -> None:
        pause = seconds
        while not finished.wait(pause):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            pause = _REPEAT_SECONDS

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        running = True
        result = function()
    finally:
        running = False
        sys.settrace(tracer)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
    if time.monotonic() >= deadline:  # the function caught the interruption, so its result is not to be trusted
        raise RewardTimeout
    return result
