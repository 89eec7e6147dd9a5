"""Stops a run cleanly when a signal arrives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from rl_dlm.distributed import ranks
from rl_dlm.distributed.launch import STOP_SIGNALS
from rl_dlm.distributed.preemption import countdown
from rl_dlm.errors import Interrupted


class StopOnSignal(TrainerCallback):
    """On SIGTERM or Ctrl-C, saves and stops once the step ends. A second Ctrl-C stops at once.

    SIGTERM also starts the countdown, which ends a step that takes too long.
    """

    def __init__(self) -> None:
        self.heard = self.agreed = 0

    def _hear(self, number: int, _: object) -> None:
        if self.heard == number == signal.SIGINT:
            raise KeyboardInterrupt  # any other exception would count as a failure of the reward that it ends
        self.heard = number
        if number == signal.SIGTERM:
            countdown.hear()

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.heard = self.agreed = 0
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        except KeyboardInterrupt:
            if self.heard != signal.SIGINT:
                raise
            raise Interrupted("Stopped without saving. The last checkpoint is whole.", signal.SIGINT) from None
        finally:
            countdown.cancel()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps and (number := ranks.maximum(self.heard)):
            self.agreed = number
            control.should_save = control.should_training_stop = True
