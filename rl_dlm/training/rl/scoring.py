"""Scores episodes under the new, old and reference policies, as the inputs of a loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.episodes.episode import Episode, Turn, turns_of
from rl_dlm.estimators.scorer import Scores
from rl_dlm.models.transfers import upload
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.inputs import LossInputs
from rl_dlm.training.rl.batch import Counts


def _padded(like: Scores, episodes: Sequence[Episode], values: Callable[[Turn], Any]) -> Tensor:
    """Joins the [response] values of each episode's turns, and pads them into [completions, length]."""
    padded = np.zeros((len(episodes), like.longest), np.float32)
    for target, episode in zip(padded, episodes, strict=True):
        row = np.concatenate(list(map(values, episode.turns)))
        target[: len(row)] = row
    return upload(padded, like.log_probs.device)


def _joined(like: Scores, log_probs: Sequence[Any]) -> Scores:
    return like.with_log_probs(torch.cat([like.log_probs.new_zeros(0), *log_probs]))


def by_plan(scores: Scores) -> Sequence[Tensor]:
    """Returns each plan's [scored] log-probabilities, without a gradient."""
    return scores.split_by_plan(scores.log_probs.detach())


def loss_inputs(new: Scores, episodes: Sequence[Episode], counts: Counts, objective: ObjectiveConfig) -> LossInputs:
    """Lays what the episodes hold out beside their `new` scores. To a loss, an episode's turns are one completion."""
    corrects, filters = objective.sampler_correction is not None, objective.top_entropy_quantile < 1
    new = new.joined([[len(turn.plan.response) for turn in episode.turns if turn.plan] for episode in episodes])
    turns, numbers = turns_of(episodes), np.array([(each.advantage, each.reward) for each in episodes], np.float32)
    advantages, rewards = upload(numbers.reshape(-1, 2), new.log_probs.device).unbind(1)
    return LossInputs(
        new=new,
        old=_joined(new, [turn.old for turn in turns]),
        reference=_joined(new, [turn.reference for turn in turns]) if objective.needs_reference else None,
        advantages=advantages,
        completion_count=counts.completions,
        token_count=counts.tokens,
        sampler_log_probs=_padded(new, episodes, lambda turn: turn.rollout.log_probs) if corrects else None,
        high_entropy=_padded(new, episodes, lambda turn: turn.high_entropy) if filters else None,
        credit=_padded(new, episodes, lambda turn: turn.advantages) if counts.credited_by_token else None,
        rewards=rewards,
        rollouts=[episode.rollouts for episode in episodes],
        rows=[episode.row for episode in episodes],
    )
