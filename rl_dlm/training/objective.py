"""Joins a scorer to a loss, as the one function of a micro-batch that the loop minimises."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk_sets
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer, Scores
from rl_dlm.models.transfers import upload
from rl_dlm.objectives.inputs import Loss, LossFunction, LossInputs
from rl_dlm.objectives.supervised import Item, SupervisedObjective
from rl_dlm.training import ranks
from rl_dlm.training.batch import Batch, Sample
from rl_dlm.training.reference import Reference
from rl_dlm.training.usage import UsageMeter


class Objective(Protocol):
    dropout: ClassVar[bool]
    """Whether dropout is on in the forward and backward passes."""

    def __call__(self, micro_batch: Batch) -> Loss:
        """Returns the loss and its metrics, each summed over the micro-batch. It may be empty."""

    def micro_batch_sizes(self, items: Sequence[Any]) -> list[int]:
        """Divides the items, in order, into runs that the scorer takes in one pass. Returns their lengths."""


@dataclass
class PolicyGradient:
    """Scores RL samples under the new, old and reference policies, and applies the recipe's loss."""

    loss: LossFunction
    scorer: Scorer
    reference: Reference | None
    meter: UsageMeter

    dropout: ClassVar[bool] = False  # it would move the ratio away from 1 at equal weights

    def __call__(self, micro_batch: Batch) -> Loss:
        samples, is_first_update = micro_batch.items, micro_batch.is_new
        plans = [sample.plan for sample in samples]
        self.meter.add_update(plans, with_reference=self.reference is not None and is_first_update)
        if self.reference and is_first_update:
            for sample, log_probs in zip(samples, _by_plan(self.reference.scores(self.scorer, plans)), strict=True):
                sample.reference = log_probs
        new = self.scorer(plans)
        if any(sample.old is None for sample in samples):
            # The weights are still those that sampled, so these are the old policy's scores too.
            for sample, log_probs in zip(samples, _by_plan(new), strict=True):
                sample.old = log_probs
        inputs = LossInputs(
            new=new,
            old=_joined(new, [sample.old for sample in samples]),
            reference=_joined(new, [sample.reference for sample in samples]) if self.reference else None,
            advantages=upload(np.array([sample.advantage for sample in samples], np.float32), new.log_probs.device),
            completion_count=micro_batch.normalizer,
            token_count=micro_batch.token_count,
            sampler_log_probs=_by_token(new, [sample.sampler_log_probs for sample in samples]),
            high_entropy=_by_token(new, [sample.high_entropy for sample in samples]),
        )
        try:
            return Loss.summed(*self.loss(inputs))
        except UserError as error:  # the other ranks still wait for this one's backward pass
            return Loss(new.log_probs[:0].sum(), {}, str(error))

    def micro_batch_sizes(self, items: Sequence[Sample]) -> list[int]:
        return _sizes([sample.plan for sample in items], self.scorer)


def _sizes(plans: Sequence[Plan], scorer: Scorer) -> list[int]:
    return chunk_sets(([plan] for plan in plans), scorer.positions_per_pass)


def _by_token(like: Scores, rows: Sequence[Any]) -> Tensor | None:
    """Pads each sample's [response] values into [completions, length], unless the samples have none."""
    if None in rows:
        return None
    padded = np.zeros((len(rows), like.longest), np.float32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return upload(padded, like.log_probs.device)


def _by_plan(scores: Scores) -> Sequence[Tensor]:
    return scores.split_by_plan(scores.log_probs.detach())


def _joined(like: Scores, log_probs: Sequence[Tensor]) -> Scores:
    return like.with_log_probs(torch.cat([like.log_probs.new_zeros(0), *log_probs]))


@dataclass
class SupervisedLoss:
    """Applies a supervised objective to reference responses."""

    objective: SupervisedObjective
    scorer: Scorer
    meter: UsageMeter

    dropout: ClassVar[bool] = True

    def __call__(self, micro_batch: Batch) -> Loss:
        return Loss(self.objective.loss(micro_batch.items, self.scorer), {})

    def micro_batch_sizes(self, items: Sequence[Item]) -> list[int]:
        plans = ranks.halting_together(lambda: list(map(self.objective.typical_plan, items)))  # an estimator may fail
        self.meter.add_update(plans)  # here, since the loss keeps its own plans to itself
        return _sizes(plans, self.scorer)
