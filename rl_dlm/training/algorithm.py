"""The base of RL and of supervised training, which share the update."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise, product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Group
from rl_dlm.estimators.chunking import chunk_sets
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.logs import task_metric
from rl_dlm.objectives.inputs import Loss
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.data_order import DataOrder
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows, Setup

Notify = Callable[[str], None]
"""Raises one of transformers' callback events, by name."""


class Step(NamedTuple):
    """Holds what a step logs."""

    metrics: dict[str, float]
    records: Sequence[Mapping[str, Any]] = ()
    """Its lines of samples.jsonl."""


class MicroBatch(NamedTuple):
    """Holds the items of one forward and backward pass."""

    items: Sequence[Any]
    ends_substep: bool
    """Whether it is the last of its gradient accumulation step."""
    is_last: bool
    """Whether the update follows it."""


class Algorithm:
    """Makes a run's steps. Its methods are called on every rank, also on one that has nothing to score.

    An item is what a loss is a sum over: an episode in RL, or else a response or a pair with its key.
    """

    dropout: ClassVar[bool] = False  # it would move a ratio or a margin at equal weights
    scores_reference = True
    """Whether the current update runs the reference policy, if there is one."""
    order: DataOrder

    def __init__(self, setup: Setup, scorer: Scorer) -> None:
        self.setup, self.recipe, self.backend = setup, setup.recipe, setup.backend
        self.scorer = replace(scorer, dropout=self.dropout, recomputed_chunk=self.backend.recomputed_chunk)

    @classmethod
    def prepare(cls, recipe: Recipe, rows: Rows, runtime: Runtime) -> None:
        """Does what must come before the model is loaded, such as refusing rows that lack a column."""

    def step(self, step: int, notify: Notify) -> Step:
        """Makes the update that follows `step` earlier ones."""
        raise NotImplementedError

    def plans_of(self, item: Any) -> list[Plan]:
        """Returns the plans that the loss scores for an item, or ones of about their size."""
        raise NotImplementedError

    def task_of(self, item: Any) -> str | None:
        raise NotImplementedError

    def loss(self, items: Sequence[Any]) -> Loss:
        """Scores the items, which may be none, and returns their summed loss and metrics."""
        raise NotImplementedError

    def held_out_losses(self, sampled: Sequence[Group]) -> dict[str, float]:
        """Returns the mean losses that an evaluation reports, by name. `sampled` are this rank's held-out groups."""
        return {}

    def before_update(self) -> None:
        """Finishes whatever needs the weights as they are."""

    def save(self, checkpoint: Path, step: int) -> None:
        """Stores what the updates after `step` need, and cannot make again from the seed and the weights."""

    def load(self, checkpoint: Path, step: int) -> None:
        """Reads back what `save` stored."""

    def close(self) -> None:
        """Drops any work that is under way."""

    def micro_batches(self, items: Sequence[Any]) -> Iterator[MicroBatch]:
        """Divides the items into passes. Every rank gets as many, so some may be empty."""
        substeps = self.recipe.training.gradient_accumulation_steps
        for substep in range(substeps):
            part = items[len(items) * substep // substeps : len(items) * (substep + 1) // substeps]
            plans: list[list[Plan]] = ranks.sync_errors(partial(list, map(self.plans_of, part)))  # estimators can fail
            self.setup.meter.add_update(list(chain(*plans)), self.scores_reference and self.setup.reference is not None)
            borders = accumulate(chunk_sets(plans, self.scorer.positions_per_pass), initial=0)
            passes = [part[start:end] for start, end in pairwise(borders)]
            passes += [[]] * (max(1, ranks.maximum(len(passes))) - len(passes))
            for number, each in enumerate(passes, 1):
                yield MicroBatch(each, number == len(passes), number == len(passes) and substep == substeps - 1)

    def update(
        self, items: Sequence[Any], normalizer: int, by_task: Mapping[str, int], step: int, notify: Notify
    ) -> dict[str, float]:
        """Makes one optimiser update on the summed loss over `normalizer`, and returns its metrics.

        `by_task` has each task's part of the normalizer.
        """
        started, sums, failure = time.perf_counter(), dict[str, Tensor](), None
        terms: list[tuple[str, Sequence[Any], Tensor]] = []
        for micro_batch in self.micro_batches(items):
            with self.backend.accumulating(micro_batch.is_last, self.dropout):
                loss = self.backend.forward(self.loss, micro_batch.items)
                self.backend.backward(loss.total / normalizer)
            for name, value in {"loss": loss.total, **loss.metrics}.items():
                sums[name] = sums.get(name, 0) + value.detach().double()
            terms += [(name, micro_batch.items, values.detach()) for name, values in loss.terms.items() if by_task]
            failure = failure or loss.failure
            if micro_batch.ends_substep and not micro_batch.is_last:
                notify("on_substep_end")
        if failures := list(filter(None, ranks.gather(failure))):
            raise ranks.Halt(failures[0])
        self.before_update()
        update = self.backend.step(step + 1, notify)  # refuses a gradient that is not finite
        totals = ranks.add_up({name: total.item() for name, total in sums.items()})
        means = {name: total / normalizer for name, total in totals.items()}
        means |= self._means_by_task(terms, by_task) if by_task else {}
        return {"loss": means["loss"], **update, **means, "seconds/update": time.perf_counter() - started}

    def _means_by_task(
        self, terms: Sequence[tuple[str, Sequence[Any], Tensor]], counts: Mapping[str, int]
    ) -> dict[str, float]:
        """Divides the sum of each task's [items] terms, on all ranks, by its count."""
        sums: dict[str, float] = {}
        for name, items, values in terms:
            for task, value in [*zip(map(self.task_of, items), values.tolist(), strict=True), *product(counts, [0])]:
                key = task_metric(str(task), name)
                sums[key] = sums.get(key, 0) + value / counts[str(task)]
        return dict(sorted(ranks.add_up(sums).items()))
