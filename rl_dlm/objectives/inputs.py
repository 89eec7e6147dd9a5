"""What a loss is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_dlm.estimators.scorer import Scores


@dataclass(frozen=True)
class LossInputs:
    """Holds some completions' scores under the policy as it is, as it sampled them, and as it was at step 0."""

    new: Scores
    old: Scores
    reference: Scores | None
    advantages: Tensor  # [completions], each the mean over its tokens
    completion_count: int
    """The completions in the global batch, whose tokens `token_count` counts."""
    token_count: int
    sampler_log_probs: Tensor | None = None  # [completions, length], for objective.sampler_correction
    high_entropy: Tensor | None = None  # [completions, length], for objective.top_entropy_quantile
    credit: Tensor | None = None  # [completions, length], if any advantages of the global batch differ by token
    rewards: Tensor | None = None  # [completions]
    rollouts: Sequence[Any] = ()
    rows: Sequence[Mapping[str, Any]] = ()

    @property
    def token_advantages(self) -> Tensor:
        """Each response token's advantage, as [completions, length], with 0 as padding."""
        if self.credit is not None:
            return self.credit
        positions = torch.arange(self.new.longest, device=self.advantages.device)
        return self.advantages[:, None] * (positions < self.new.lengths[:, None])

    @property
    def teacher(self) -> Scores | None:
        return self.new.teacher


Metrics = Mapping[str, Tensor]
LossFunction = Callable[[LossInputs], tuple[Tensor, Metrics]]
"""Returns a loss and metrics for each completion. The loop averages them over the global batch."""


class Loss(NamedTuple):
    """A loss and its metrics, each summed over a micro-batch."""

    total: Tensor
    metrics: Metrics
    failure: str | None = None
    """Why a user's loss gave none. The run stops once all ranks have made their backward passes."""
    terms: Metrics = {}
    """The loss and its metrics before they were summed, each as [items], if the loss has them."""

    @classmethod
    def summed(cls, losses: Tensor, metrics: Metrics) -> "Loss":
        sums = {name: values.sum() for name, values in metrics.items()}
        return cls(losses.sum(), sums, terms={"loss": losses, **metrics})


def token_mean(sums: Tensor, batch: LossInputs) -> Tensor:
    """Rescales [completions] sums over tokens, so that their mean over the global batch is a mean over its tokens."""
    return sums * (batch.completion_count / batch.token_count)
