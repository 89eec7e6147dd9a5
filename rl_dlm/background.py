"""Runs work beside the main thread."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts `work` on a daemon thread. An executor's thread would keep a process that was stopped from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    # Each thread has its own current GPU, which starts as the first, and not as this rank's.
    torch = sys.modules.get("torch")
    gpu = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if torch and gpu is not None:
                torch.cuda.set_device(gpu)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def already(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
