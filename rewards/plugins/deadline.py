"""Calls a user's function in this process, under a timeout."""

import _thread
import asyncio
import ctypes
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from types import FrameType
from typing import Any

from rl_dlm.background import in_background

_REPEAT_SECONDS = 0.05


class RewardTimeout(BaseException):
    """The call ran out of time. It is not an Exception, so that `except Exception` in the function lets it through."""


class _Interrupt(RewardTimeout):
    """The timeout as raised inside the function. Discarding it, as a bare `except:` does, sends the signal again.

    That signal arrives after the `try` statement, and so ends a retry loop. A `__del__` written in Python would
    receive the signal itself.
    """

    __del__ = staticmethod(partial(_thread.interrupt_main, signal.SIGVTALRM))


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
    in_background(loop.run_forever)
    return loop


def _result(future: Future[Any], deadline: float) -> Any:
    if not wait([future], max(0.0, deadline - time.monotonic())).done and not future.done():
        future.cancel()
        raise RewardTimeout
    return future.result()


def _call_on_new_thread(function: Callable[[], Any], deadline: float) -> Any:
    """Stops waiting at the deadline, and raises the timeout in the function too, so that it does not spin for ever."""
    running: list[int] = []

    def call() -> Any:
        running.append(threading.get_ident())
        try:
            return function()
        finally:
            running.clear()

    try:
        return _result(in_background(call), deadline)
    except RewardTimeout:
        for thread in running:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(RewardTimeout))
        raise


def _call_on_main_thread(function: Callable[[], Any], seconds: float, deadline: float) -> Any:
    """Calls the function without a new thread, because many rewards set SIGALRM timeouts, which fail on any other.

    SIGVTALRM interrupts it. A thread sends that to a function that waits, and a CPU timer to one that holds the GIL.
    """
    running, finished = False, threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if running and time.monotonic() >= deadline:
            raise _Interrupt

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
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
    if time.monotonic() >= deadline:  # the function caught the interruption, so its result is not to be trusted
        raise RewardTimeout
    return result
