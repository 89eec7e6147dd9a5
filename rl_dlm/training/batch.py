"""What a collector hands to the loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from rl_dlm.estimators.plan import Plan
from rl_dlm.training import ranks


@dataclass
class Sample:
    """A graded completion, as RL trains on it. The first update on its batch fills in the scores that it lacks."""

    plan: Plan
    advantage: float
    old: Tensor | None = None  # [scored]
    reference: Tensor | None = None  # [scored]
    sampler_log_probs: list[float] | None = None  # [response], if the loss corrects for the sampler
    high_entropy: list[bool] | None = None  # [response], if the loss keeps only such tokens


class Counts(NamedTuple):
    """The completions in a global batch's loss, and their tokens."""

    completions: int
    tokens: int


@dataclass(frozen=True)
class Batch:
    """This rank's shard of what one update trains on, or a micro-batch of that."""

    items: Sequence[Any]
    normalizer: int
    """What summed losses are divided by: the global batch's completions, pairs or tokens."""
    token_count: int = 1
    """The global batch's, for an RL loss that averages over tokens."""
    policy_version: int = 0
    """The updates that the weights which sampled it had had."""
    is_new: bool = True
    """Whether no update has been made on it yet."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Of the global batch."""
    records: Sequence[Mapping[str, Any]] = ()
    """Lines for samples.jsonl."""
    ends_substep: bool = True
    """Whether this micro-batch is the last of its gradient accumulation step."""
    is_last: bool = True
    """Whether the update follows this micro-batch."""

    def split(self, substeps: int, sizes: Callable[[Sequence[Any]], list[int]]) -> Iterator["Batch"]:
        """Yields the micro-batches of `substeps` accumulation steps. `sizes` divides the items of one of those.

        Every rank gets as many, so some may be empty.
        """
        for substep in range(substeps):
            items = self.items[len(self.items) * substep // substeps : len(self.items) * (substep + 1) // substeps]
            borders = [0, *accumulate(sizes(items))]
            parts = [items[start:end] for start, end in pairwise(borders)]
            parts += [[]] * (max(1, ranks.maximum(len(parts))) - len(parts))
            for number, part in enumerate(parts, 1):
                ends = number == len(parts)
                yield replace(self, items=part, ends_substep=ends, is_last=ends and substep == substeps - 1)
