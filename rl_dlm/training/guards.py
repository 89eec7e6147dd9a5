"""Ways for a run to stop cleanly."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from rl_dlm.errors import Interrupted, UserError
from rl_dlm.training import ranks
from rl_dlm.training.launch import STOP_SIGNALS

KEYS_TO_LOWER = {
    "sampling": "Lower sampling.batch_size or sampling.max_new_tokens, or set training.merge_for_rollouts=false",
    "the update": (
        "Raise training.gradient_accumulation_steps, lower training.positions_per_pass, "
        "or set training.activation_checkpointing=true"
    ),
}


@contextmanager
def naming_memory_keys(phase: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator has no exception class of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory in {phase}. {KEYS_TO_LOWER[phase]}.") from error


class GradientWatch:
    """Sees each gradient as it is made, since ZeRO scatters and frees them before the backward call returns."""

    def __init__(self, model: nn.Module) -> None:
        self._peaks: list[Tensor] = []
        self._hooks = [p.register_hook(self._see) for p in model.parameters() if p.requires_grad]

    def _see(self, gradient: Tensor) -> None:
        self._peaks.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))

    def require_finite(self, loss: Tensor, step: int) -> None:
        finite = torch.stack([loss.detach().float(), *self._peaks]).isfinite().all()
        self._peaks.clear()
        if ranks.most(int(not finite)):
            raise ranks.Halt(
                f"The loss or its gradient is not finite in step {step}, so that update was not made. "
                "Look for an extreme reward in samples.jsonl, or lower training.learning_rate."
            )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class StopOnSignal(TrainerCallback):
    """SIGTERM and Ctrl-C let the step finish, then save and stop. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.heard = self.agreed = 0

    def _hear(self, number: int, _: object) -> None:
        if self.heard == number == signal.SIGINT:
            raise Interrupted("Stopped without saving. The last checkpoint is whole.", number)
        self.heard = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.heard = self.agreed = 0
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps and (number := ranks.most(self.heard)):
            self.agreed = number
            control.should_save = control.should_training_stop = True
