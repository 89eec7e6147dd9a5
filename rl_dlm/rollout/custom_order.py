"""Asks a user's unmasking order for its priorities."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.user_functions import Choice, call, describe_result, name_of


@dataclass(frozen=True)
class Step:
    """What an order knows of one completion's masked positions in a denoising step, from left to right."""

    positions: Tensor  # [masked], counted from the first prompt token
    tokens: Tensor  # [masked], as drawn
    noise: Tensor  # [masked], uniform between 0 and 1, from the completion's own random stream
    _logits: Tensor  # [masked, vocab]

    @cached_property
    def log_probs(self) -> Tensor:
        """The model's own, before temperature and filters: [masked, vocab]."""
        # The mask token's is finite, so that probabilities times log-probabilities hold no NaN.
        return self._logits.float().log_softmax(-1).clamp_(min=torch.finfo(torch.float32).min)


def _priority(order: Choice, step: Step) -> Tensor:
    result = call("order", order, step)
    try:
        priority = torch.as_tensor(result, device=step.positions.device)
    except (RuntimeError, TypeError, ValueError):
        priority = None
    if priority is None or priority.shape != step.positions.shape or priority.is_complex():
        raise UserError(
            f"The order {name_of(order)} must return a real number for each of the {len(step.positions)} masked "
            f"positions, but returned {describe_result(result)}."
        )
    return priority.double()  # float32 would tie large integers


def custom_priorities(order: Choice, step: Step, counts: list[int]) -> Tensor:
    """Returns the [masked] priorities of a step that holds several completions, with `counts` positions each.

    The order is called for one completion at a time, so that its result cannot depend on the rest of the batch.
    """
    fields = (each.split(counts) for each in (step.positions, step.tokens, step.noise, step._logits))
    priorities = [_priority(order, Step(*row)) for row in zip(*fields, strict=True) if len(row[0])]
    joined = torch.cat([step.noise.new_zeros(0).double(), *priorities])
    if not joined.isfinite().all() and step._logits.amax(1).isfinite().all():  # or else the model is at fault
        raise UserError(f"The order {name_of(order)} returned a priority that is not finite.")
    return joined
