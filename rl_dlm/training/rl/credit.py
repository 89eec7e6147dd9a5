"""Gives each token of a batch its advantage, and marks the turns that the updates will score."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Episode, Turn, turns_of
from rl_dlm.objectives.advantages import batch_advantages
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.rl.batch import Batch, Counts


def _in_loss(episode: Episode, objective: ObjectiveConfig) -> bool:
    return episode.reward is not None and not (objective.drop_truncated and episode.reply.truncated)


def _mark_high_entropy(turns: Sequence[Turn], fraction: float) -> None:
    """Marks the tokens whose entropy is in the top `fraction` of all ranks' tokens."""
    entropies = np.concatenate(ranks.gather([value for turn in turns for value in turn.rollout.entropies]))
    if not all(ranks.gather(all(turn.rollout.entropies for turn in turns))):
        raise ranks.Halt("objective.top_entropy_quantile needs entropies, which this sampler does not record.")
    least = float(np.quantile(entropies, 1 - fraction)) if len(entropies) else 0.0
    for turn in turns:
        turn.high_entropy = [entropy >= least for entropy in turn.rollout.entropies]


def assign_advantages(batch: Batch, recipe: Recipe) -> None:
    """Sets the advantages of this rank's turns, and counts the completions and tokens in the global batch's loss."""
    objective, rewards, kept = recipe.rl, batch.summary.rewards, batch.kept(recipe)
    advantages, in_loss = np.zeros(rewards.shape), list[Episode]()
    advantages[kept] = ranks.sync_errors(lambda: batch_advantages(rewards[kept], objective))
    for group in batch.groups:
        index = batch.summary.keys.index(group[0].key)
        for episode, advantage in zip(group, advantages[index], strict=True):
            counts = kept[index] and _in_loss(episode, objective)
            in_loss += [episode] if counts else []
            for turn in episode.turns:
                turn.advantages = np.full(len(turn.rollout.response_ids), advantage)
                turn.is_trained = bool(counts and (advantage or not objective.skips_zero_advantages))
    turns = turns_of(in_loss)
    sums = ranks.add_up({"completions": len(in_loss), "tokens": sum(len(turn.advantages) for turn in turns)})
    batch.counts = Counts(*(max(1, int(count)) for count in sums.values()))
    if any(batch.summary.tasks):
        batch.task_counts = {t: int(n) for t, n in ranks.add_up(Counter(str(each.task) for each in in_loss)).items()}
    if objective.top_entropy_quantile < 1:
        _mark_high_entropy(turns, objective.top_entropy_quantile)
