"""Scores turns under the new, old and reference policies, as the inputs of a loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.episodes.episode import Turn
from rl_dlm.estimators.scorer import Scores
from rl_dlm.models.transfers import upload
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.inputs import LossInputs
from rl_dlm.training.rl.batch import Counts


def _padded(like: Scores, rows: Sequence[Any]) -> Tensor:
    """Pads each turn's [response] values into [completions, length]."""
    padded = np.zeros((len(rows), like.longest), np.float32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return upload(padded, like.log_probs.device)


def _joined(like: Scores, log_probs: Sequence[Any]) -> Scores:
    return like.with_log_probs(torch.cat([like.log_probs.new_zeros(0), *log_probs]))


def by_plan(scores: Scores) -> Sequence[Tensor]:
    """Returns each plan's [scored] log-probabilities, without a gradient."""
    return scores.split_by_plan(scores.log_probs.detach())


def loss_inputs(new: Scores, turns: Sequence[Turn], counts: Counts, objective: ObjectiveConfig) -> LossInputs:
    """Lays what the turns hold out beside their `new` scores."""
    corrects, filters = objective.sampler_correction is not None, objective.top_entropy_quantile < 1
    return LossInputs(
        new=new,
        old=_joined(new, [turn.old for turn in turns]),
        reference=_joined(new, [turn.reference for turn in turns]) if objective.needs_reference else None,
        advantages=upload(np.array([turn.advantage for turn in turns], np.float32), new.log_probs.device),
        completion_count=counts.completions,
        token_count=counts.tokens,
        sampler_log_probs=_padded(new, [turn.rollout.log_probs for turn in turns]) if corrects else None,
        high_entropy=_padded(new, [turn.high_entropy for turn in turns]) if filters else None,
    )
