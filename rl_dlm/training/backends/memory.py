"""Explains running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rl_dlm.errors import UserError

KEYS_TO_LOWER = {
    "sampling": "Lower sampling.batch_size or sampling.max_new_tokens, or set training.merge_for_rollouts=false",
    "the update": ("Lower training.positions_per_pass, or set training.activation_checkpointing=true"),
}


@contextmanager
def explain_oom(phase: str) -> Iterator[None]:
    """Turns running out of memory into an error that names the keys to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator has no exception class of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory in {phase}. {KEYS_TO_LOWER[phase]}.") from error
