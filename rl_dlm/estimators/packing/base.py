"""What each way of packing plans tells the scorer, the chunking and the count of FLOPs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.plan import Plan, View
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


class Cost(NamedTuple):
    """The work of one plan in a pass of its own."""

    positions: int = 0
    attention_pairs: float = 0
    """The number of (query, key) pairs."""
    shared_positions: int = 0
    """Those of the positions that a pass runs once for all its plans with the same `key`."""
    key: Hashable = None


class Packing(Protocol):
    """Lays plans out for a pass of the model. Its methods take only plans that have views."""

    def cost(self, plan: Plan) -> Cost: ...

    def inherited(self, plan: Plan, previous: Plan) -> int:
        """Counts those of the plan's shared positions that a pass has already run for the plan before it."""
        return 0

    def split(self, plan: Plan, limit: int) -> Iterator[Sequence[View]]:
        """Divides the plan's views, in order, into runs of about `limit` positions or fewer."""

    def states(self, model: DiffusionLM, plans: Sequence[Plan]) -> Tensor:
        """Runs the body once, and returns the [scored, width] states that predict the scored tokens."""


def states_at(body: Callable[[Tensor], Tensor], sources: np.ndarray, device: torch.device) -> Tensor:
    """Runs `body(needed)`, and returns the [scored, width] states at `sources` of its flattened output."""
    states = body(upload(np.unique(sources), device))
    return states.flatten(0, -2).index_select(0, upload(sources, device))
