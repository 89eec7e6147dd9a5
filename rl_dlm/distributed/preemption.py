"""Cuts a process's work short when its job is about to be killed, so that the run has time to save.

Schedulers send SIGKILL about 30 seconds after SIGTERM, and one step of a large model takes minutes.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 5.0
"""How long a step may go on after SIGTERM. One that ends by then is kept."""


class OutOfTime(KeyboardInterrupt):
    """Raised inside the work that is cut short. As a KeyboardInterrupt, it does not count as a reward's failure."""


class Countdown:
    """The time left after SIGTERM. Signals belong to the process, so there is one: `countdown`."""

    def __init__(self) -> None:
        self.expired = False
        self.may_interrupt = True
        """False makes `interruptible` do nothing."""
        self._inside = False
        self._timer: threading.Timer | None = None

    def hear(self) -> None:
        """Call it from SIGTERM's handler. The first call starts the count, at whose end the signal comes again."""
        if self._timer is None:
            self._timer = threading.Timer(PATIENCE_SECONDS, self._expire)
            self._timer.start()
        elif self.expired and self._inside:
            self._inside = False
            raise OutOfTime

    def _expire(self) -> None:
        self.expired = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # it also ends a wait or a sleep

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        self.expired, self._inside, self._timer = False, False, None

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Holds work that may end at any line, with `OutOfTime`. It must not change the weights or talk to a rank."""
        try:
            self._inside = self.may_interrupt
            if self.expired and self._inside:
                raise OutOfTime
            yield
        finally:
            self._inside = False


countdown = Countdown()
