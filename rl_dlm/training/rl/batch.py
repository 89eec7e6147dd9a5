"""A batch of episodes, and the rounds in which DAPO's dynamic sampling (https://arxiv.org/abs/2503.14476) fills it.

The rounds follow from the global batch's rewards alone, so every rank comes to the same ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import ceil
from typing import NamedTuple

import numpy as np

from rl_dlm.episodes.episode import Group, Turn, turns_of
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.worker import Summary


class Counts(NamedTuple):
    """Counts the completions in a global batch's loss, their tokens, and those whose tokens' advantages differ."""

    completions: int = 1
    tokens: int = 1
    credited_by_token: int = 0


@dataclass
class Batch:
    """Holds this rank's groups of one batch, and what it knows of the global batch."""

    number: int
    rows: dict[int, int] = field(default_factory=dict)
    """The row at each index of the global batch."""
    groups: list[Group] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)
    rounds: int = 0
    counts: Counts = field(default_factory=Counts)
    task_counts: dict[str, int] = field(default_factory=dict)
    """Each task's completions in the loss."""
    gaps: dict[str, float] = field(default_factory=dict)
    """The sampler's gaps, as they were under the weights that sampled."""
    reward_logs: dict[str, float] | None = None
    """What the rewards logged on this rank, once a prefetched batch is graded."""

    @property
    def turns(self) -> list[Turn]:
        return turns_of(chain(*self.groups))

    def add_round(self, groups: Sequence[Group], summary: Summary) -> None:
        self.groups += groups
        self.summary += summary
        self.rounds += 1

    def verdicts(self) -> list[tuple[int, list[float | None]]]:
        """Returns each group's row, and whether each of its completions is correct."""
        groups = zip(self.summary.keys, self.summary.groups, strict=True)
        return [(self.rows[key[2]], [episode["accuracy"] for episode in group]) for key, group in groups]

    def kept(self, recipe: Recipe) -> np.ndarray:
        """Marks the [groups] that are trained on: all, or the first `prompts_per_step` whose rewards differ."""
        usable = self.summary.spreads | (not recipe.rl.dynamic_sampling)
        return usable & (usable.cumsum() <= recipe.training.prompts_per_step)

    def missing(self, recipe: Recipe) -> range:
        """Returns the indices of the rows that the next round draws: as many as should fill the batch, or none."""
        if self.rounds == recipe.rl.max_sampling_rounds:
            return range(0)
        wanted, kept = recipe.training.prompts_per_step, self.kept(recipe)
        count = min(wanted, ceil((wanted - kept.sum()) * len(kept) / kept.sum())) if kept.any() else wanted
        return range(self.rounds * wanted, self.rounds * wanted + count)
