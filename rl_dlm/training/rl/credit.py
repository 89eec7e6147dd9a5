"""Gives each token of a batch its advantage, and marks the turns that the updates will score."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Episode, Group, Turn, turns_of
from rl_dlm.errors import UserError
from rl_dlm.objectives.advantages import GradedGroup, deviation, group_advantages, has_spread
from rl_dlm.objectives.config import ObjectiveConfig, why_no_token_credit
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.rl.batch import Batch, Counts


def _in_loss(episode: Episode, objective: ObjectiveConfig) -> bool:
    if objective.drop_truncated and episode.reply.truncated:
        return False
    return episode.reward is not None if objective.uses_rewards else bool(episode.correct or not objective.correct_only)


def _mark_high_entropy(turns: Sequence[Turn], fraction: float) -> None:
    """Marks the tokens whose entropy is in the top `fraction` of all ranks' tokens."""
    entropies = np.concatenate(ranks.gather([value for turn in turns for value in turn.rollout.entropies]))
    if not all(ranks.gather(all(turn.rollout.entropies for turn in turns))):
        raise ranks.Halt("objective.top_entropy_quantile needs entropies, which this sampler does not record.")
    least = float(np.quantile(entropies, 1 - fraction)) if len(entropies) else 0.0
    for turn in turns:
        turn.high_entropy = [entropy >= least for entropy in turn.rollout.entropies]


def _graded(episodes: Sequence[Episode]) -> GradedGroup:
    by_token = [np.full(each.response_length, each.token_rewards or each.reward, float) for each in episodes]
    return GradedGroup(
        np.array([each.reward for each in episodes], float),
        [each.response_length for each in episodes],
        by_token if any(map(has_spread, by_token)) else None,
        [each.rollouts for each in episodes],
        [each.row for each in episodes],
    )


def _require_honoured(episodes: Iterable[Episode], recipe: Recipe) -> None:
    """Refuses advantages that differ within a completion, if the update could not tell its tokens apart."""
    reason = why_no_token_credit(recipe.rl, recipe.estimator)
    if not recipe.sampling.section.scores_plain_views:
        reason = "this sampler's rollouts are scored whole. Give each completion one number"
    if reason and any(np.ptp(episode.token_advantages) for episode in episodes):
        raise UserError(f"An advantage or a reward differs between a completion's tokens, but {reason}.")


def _clear(groups: Sequence[Group]) -> None:
    for turn in turns_of(chain(*groups)):
        turn.advantages, turn.is_trained = np.zeros(len(turn.rollout.response_ids)), False


def give_advantages(groups: Sequence[Group], rewards: np.ndarray, recipe: Recipe) -> None:
    """Sets these groups' advantages, which are 0 where there is no reward. `rewards` are the global batch's."""
    _clear(groups)
    members = [own for group in groups if (own := [episode for episode in group if episode.reward is not None])]
    graded = list(map(_graded, members))
    variances = [each for group in graded for each in group.token_variances]
    scale = deviation(rewards, sorted(chain(*ranks.gather(variances)))) if recipe.rl.scale_rewards == "batch" else 0.0

    def give() -> None:
        for episodes, group in zip(members, graded, strict=True):
            for episode, values in zip(episodes, group_advantages(group, scale, recipe.rl), strict=True):
                for turn in episode.turns:
                    turn.advantages, values = np.split(values, [len(turn.rollout.response_ids)])
        _require_honoured(chain(*members), recipe)

    ranks.sync_errors(give)


def assign_advantages(batch: Batch, recipe: Recipe) -> None:
    """Sets the advantages of this rank's turns, and counts the completions and tokens in the global batch's loss."""
    objective, kept = recipe.rl, batch.kept(recipe)
    groups = [group for group in batch.groups if kept[batch.summary.keys.index(group[0].key)]]
    _clear(batch.groups)
    if objective.uses_rewards:
        give_advantages(groups, batch.summary.rewards[kept], recipe)
    in_loss = [episode for episode in chain(*groups) if _in_loss(episode, objective)]
    for episode in in_loss:
        for turn in episode.turns:
            turn.is_trained = bool(episode.token_advantages.any() or not objective.skips_zero_advantages)
    tokens, credited = sum(e.response_length for e in in_loss), sum(np.ptp(e.token_advantages) > 0 for e in in_loss)
    sums = ranks.add_up({"completions": len(in_loss), "tokens": tokens, "credited": int(credited)})
    batch.counts = Counts(max(1, int(sums["completions"])), max(1, int(sums["tokens"])), int(sums["credited"]))
    if any(batch.summary.tasks):
        batch.task_counts = {t: int(n) for t, n in ranks.add_up(Counter(str(each.task) for each in in_loss)).items()}
    if objective.top_entropy_quantile < 1:
        _mark_high_entropy(turns_of(in_loss), objective.top_entropy_quantile)
