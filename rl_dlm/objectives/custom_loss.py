"""Calls a user's loss, and checks what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import Scores
from rl_dlm.logs import RESERVED_METRICS, without_clashes
from rl_dlm.objectives.grpo import Tokens, squared_kl
from rl_dlm.objectives.inputs import LossInputs, Metrics
from rl_dlm.user_functions import Choice, call, describe_result, name_of


@dataclass(frozen=True)
class CustomLoss:
    choice: Choice
    options: Mapping[str, Any]
    kl_weight: float
    """The weight of a KL term that is added to the user's loss."""

    def __call__(self, batch: LossInputs) -> tuple[Tensor, Metrics]:
        if not len(batch.advantages):  # the user's loss need not expect an empty micro-batch
            return batch.new.total(), {}
        try:
            result = call("loss", self.choice, batch, **self.options)
        except UserError as error:
            if batch.reference is None and "NoneType" in str(error):
                raise UserError(
                    f"{error}. To get batch.reference, set kl_weight above 0, and take it as a parameter."
                ) from None
            raise
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, given = result if has_metrics else (result, {})
        self._check(losses, len(batch.advantages))
        self._check_gradient(losses, batch.new)
        checked = {str(name): self._metric(name, value, losses) for name, value in given.items()}
        metrics = without_clashes(checked, RESERVED_METRICS, "loss")
        if self.kl_weight and batch.reference is not None:
            kl = squared_kl(Tokens.of(batch, replayed=False), batch.reference)[:, 0]
            return losses + self.kl_weight * kl, metrics | {"kl": kl}
        return losses, metrics

    def _error(self, problem: str) -> UserError:
        return UserError(f"The loss {name_of(self.choice)} {problem}.")

    def _check(self, losses: Any, count: int) -> None:
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            raise self._error(
                f"must return a tensor of shape [{count}], with a loss for each completion, and optionally a dict of "
                f"metrics. It returned {describe_result(losses)}"
            )
        if not losses.requires_grad:
            raise self._error("has no gradient. Compute it from batch.new")
        if not losses.isfinite().all():
            raise self._error("returned a value that is not finite")

    def _check_gradient(self, losses: Tensor, scores: Scores) -> None:
        """Runs the backward pass of the loss alone, where a failure can still be named and saved."""
        divergences = scores.teacher.divergences if scores.teacher else None
        inputs = [each for each in (scores.log_probs, scores.entropies, divergences) if each is not None]
        try:
            gradients = torch.autograd.grad(losses.sum(), inputs, retain_graph=True, materialize_grads=True)
        except RuntimeError as error:
            raise self._error(f"cannot be differentiated: {str(error).partition('. Hint')[0]}") from error
        if not torch.cat(gradients).isfinite().all():
            raise self._error("has a gradient that is not finite")

    def _metric(self, name: str, value: Any, losses: Tensor) -> Tensor:
        """Returns a metric for each completion. A single number stands for each of them."""
        if isinstance(value, str | None) or getattr(value, "shape", ()) not in ((), losses.shape):
            raise self._error(
                f"must give the metric {name!r} one number, or one for each completion, not {describe_result(value)}"
            )
        try:
            values = torch.as_tensor(value, device=losses.device).detach().float().expand_as(losses)
        except (RuntimeError, TypeError, ValueError):
            raise self._error(f"gave the metric {name!r} no number, but {describe_result(value)}") from None
        if not values.isfinite().all():
            raise self._error(f"gave the metric {name!r} a value that is not finite")
        return values
