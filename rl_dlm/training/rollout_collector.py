"""The collector of RL: samples a group for each prompt, grades it, and plans how it will be scored."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rl_dlm.episodes import Episode, Example
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.objectives.advantages import batch_advantages, deviation, has_spread
from rl_dlm.randomness import Key
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.training import ranks
from rl_dlm.training.batch import Batch, Counts, Sample
from rl_dlm.training.batch_file import load_groups, save_groups
from rl_dlm.training.collector import Collector, draw_rows
from rl_dlm.training.config import DiffusionGRPOConfig
from rl_dlm.training.dynamic_sampling import kept_groups, next_round_size
from rl_dlm.training.sampler_gap import SamplerGap
from rl_dlm.training.worker import Graded, RolloutWorker

IDLE_BATCHES = 3  # in a row, before a run warns of no gradient or stops for lack of rewards


class Group(NamedTuple):
    episodes: list[Episode]
    key: Key
    place: int
    """Among the groups of all ranks and rounds."""


@dataclass
class Sampled:
    """All that was sampled for a batch, in one round or several."""

    groups: list[Group] = field(default_factory=list)
    """This rank's."""
    graded: Graded = field(default_factory=Graded)
    rounds: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: {"seconds/rollout": 0.0, "seconds/reward": 0.0})

    @property
    def rewards(self) -> np.ndarray:
        """Those of all ranks, as [groups, group_size], with NaN where there is none."""
        return np.array([[episode["reward"] for episode in group] for group in self.graded.global_groups], dtype=float)


def _entropy(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the mean entropy over the global batch's tokens, if the sampler records it."""
    own = [value for group in groups for episode in group.episodes for value in episode.rollout.entropies]
    sums = ranks.add_up({"nats": sum(own), "tokens": len(own)})
    return {"entropy": sums["nats"] / sums["tokens"]} if sums["tokens"] else {}


class RolloutCollector(Collector):
    """Samples a new batch every `updates_per_batch` steps, and hands it out again in between."""

    def __init__(
        self, worker: RolloutWorker, scorer: Scorer, examples: Sequence[Example], config: DiffusionGRPOConfig
    ) -> None:
        self.worker, self.scorer, self.examples = worker, scorer, examples
        self.objective, self.spec = config.objective, scorer.model.spec
        self.groups: Sequence[list[Sample]] = []
        """This rank's groups of the current batch, without the samples that can have no gradient."""
        self.counts = Counts(1, 1)
        self.batches = self.idle_batches = self.ungraded_batches = 0
        self.configure(config)

    def configure(self, config: DiffusionGRPOConfig) -> None:
        """Takes the settings to sample and plan with. A resume may change them before the first batch."""
        self.config = config
        self.sampler_gap = SamplerGap(self.worker.backend, self.scorer, config.sampling.cache, config.estimator.cache)

    def batch_for(self, step: int) -> Batch:
        number, earlier_updates = divmod(step, self.objective.updates_per_batch)
        if earlier_updates:
            return replace(self._current(number), is_new=False, metrics=Sampled().seconds)

        sampled, kept = self._sample(number)
        self._require_rewards(sampled, number)
        advantages, groups = np.zeros(sampled.rewards.shape), [group for group in sampled.groups if kept[group.place]]
        advantages[kept] = ranks.halting_together(lambda: batch_advantages(sampled.rewards[kept], self.objective))
        in_loss = [episode for group in groups for episode in group.episodes if self._in_loss(episode)]
        self.counts, least_entropy = self._count(in_loss), self._least_entropy(in_loss)
        self.groups = ranks.halting_together(
            lambda: [self._plan(group, advantages[group.place], least_entropy) for group in groups]
        )
        return replace(
            self._current(number), metrics=self._metrics(sampled), records=self._records(sampled, advantages)
        )

    def save(self, checkpoint: Path, step: int) -> None:
        if step % self.objective.updates_per_batch:
            save_groups(checkpoint, self.groups, self.counts)

    def load(self, checkpoint: Path, step: int) -> None:
        if step % self.objective.updates_per_batch:
            self.groups, self.counts = load_groups(checkpoint, self.spec, self.scorer.model.device)

    def _current(self, number: int) -> Batch:
        return Batch([sample for group in self.groups for sample in group], *self.counts, self._policy_version(number))

    def _policy_version(self, number: int) -> int:
        return number * self.objective.updates_per_batch

    def _sample(self, number: int) -> tuple[Sampled, np.ndarray]:
        """Samples and grades batch `number`. Also marks the [groups] that are trained on."""
        sampled, wanted = Sampled(), self.config.prompts_per_step
        self._add_round(sampled, number, wanted)
        if not self.objective.dynamic_sampling:
            return sampled, np.ones(wanted, bool)
        while True:
            kept = kept_groups(sampled.rewards, wanted)
            if kept.sum() == wanted or sampled.rounds == self.objective.max_sampling_rounds:
                return sampled, kept
            self._add_round(sampled, number, next_round_size(kept, wanted))

    def _rows(self, number: int, rounds: int = 0, prompts: int | None = None) -> tuple[list[Example], list[Key]]:
        """Returns this rank's share of the first `prompts` rows that batch `number` draws after so many `rounds`."""
        rows = ranks.shard(draw_rows(self.config, len(self.examples), number, rounds)[:prompts])
        return [self.examples[index] for index, _ in rows], [key for _, key in rows]

    def _add_round(self, sampled: Sampled, number: int, prompts: int) -> None:
        examples, keys = self._rows(number, sampled.rounds, prompts)
        started = time.perf_counter()
        rollouts = self.worker.sample(self.config.sampling, examples, keys, self.objective.group_size, grouped=True)
        sampled.seconds["seconds/rollout"] += time.perf_counter() - started
        started = time.perf_counter()
        graded = self.worker.grade(examples, rollouts)
        sampled.seconds["seconds/reward"] += time.perf_counter() - started
        earlier = len(sampled.graded.global_groups)
        sampled.groups += map(Group, graded.groups, keys, ranks.shard(range(earlier, earlier + prompts)))
        sampled.graded, sampled.rounds = sampled.graded + graded, sampled.rounds + 1

    def _require_rewards(self, sampled: Sampled, number: int) -> None:
        """Stops a run in which no sample gets a reward: in several batches in a row, or in all since it started."""
        self.batches += 1
        self.ungraded_batches = self.ungraded_batches + 1 if np.isnan(sampled.rewards).all() else 0
        is_last = (number + 1) * self.objective.updates_per_batch >= self.config.max_steps
        if self.ungraded_batches >= IDLE_BATCHES or (is_last and self.ungraded_batches == self.batches):
            notes = ranks.gather([episode.note for group in sampled.groups[:1] for episode in group.episodes])
            cause = next(filter(None, chain(*notes)), f"{', '.join(self.worker.grader.names)} returned None.")
            self.batches = self.ungraded_batches = 0
            raise ranks.Halt(f"No sample could be graded, so nothing is being trained. The cause: {cause}")

    def _in_loss(self, episode: Episode) -> bool:
        return episode.reward is not None and not (self.objective.drop_truncated and episode.rollout.truncated)

    def _count(self, episodes: Sequence[Episode]) -> Counts:
        own = {"completions": len(episodes), "tokens": sum(len(each.rollout.response_ids) for each in episodes)}
        return Counts(*(max(1, int(count)) for count in ranks.add_up(own).values()))

    def _least_entropy(self, episodes: Sequence[Episode]) -> float | None:
        """Finds the entropy from which `top_entropy_quantile` keeps a token, over all ranks' tokens."""
        if (share := self.objective.top_entropy_quantile) == 1:
            return None
        entropies = np.concatenate(ranks.gather([value for each in episodes for value in each.rollout.entropies]))
        return float(np.quantile(entropies, 1 - share)) if len(entropies) else 0.0

    def _plan(self, group: Group, advantages: np.ndarray, least_entropy: float | None) -> list[Sample]:
        wanted = [
            index
            for index, episode in enumerate(group.episodes)
            if self._in_loss(episode) and (advantages[index] or not self.objective.skips_zero_advantages)
        ]
        if not wanted:
            return []
        rollouts = [episode.rollout for episode in group.episodes]
        if least_entropy is not None and not rollouts[0].entropies:
            raise UserError("objective.top_entropy_quantile needs entropies, which this sampler does not record.")
        plans = self._plans_of(group)
        return [
            Sample(
                plans[index],
                float(advantages[index]),
                old=self._old(group, index),
                sampler_log_probs=rollouts[index].log_probs if self.objective.sampler_correction else None,
                high_entropy=None if least_entropy is None else [e >= least_entropy for e in rollouts[index].entropies],
            )
            for index in wanted
        ]

    def _plans_of(self, group: Group) -> list[Plan]:
        return self._plans([episode.rollout for episode in group.episodes], group.key)

    def _plans(self, rollouts: Sequence[Rollout], key: Key) -> list[Plan]:
        return plan_group(self.config.estimator, [Response.from_rollout(self.spec, each) for each in rollouts], key)

    def _old(self, group: Group, index: int) -> Tensor | None:
        """Returns a sample's scores under the weights that drew it, unless its first update will give those."""
        return None

    def _gaps(self, groups: Sequence[Group]) -> dict[str, float]:
        return self.sampler_gap([[e.rollout for e in group.episodes] for group in groups], [g.key for g in groups])

    def _records(self, sampled: Sampled, advantages: np.ndarray) -> list[dict[str, Any]]:
        return [
            episode.sample("train", self.scorer.model.tokenizer) | {"advantage": float(advantage)}
            for group in sampled.groups[:1]
            for episode, advantage in zip(group.episodes, advantages[group.place], strict=True)
        ]

    def _metrics(self, sampled: Sampled) -> dict[str, float]:
        """Returns the global batch's metrics. They are of all that was sampled, also of groups that were not kept."""
        groups, rewards = sampled.groups, sampled.rewards
        metrics = sampled.graded.metrics | {"reward_std": deviation(rewards)}
        metrics["no_spread_share"] = float(np.mean([not has_spread(group) for group in rewards]))
        if self.objective.dynamic_sampling:
            metrics["sampling_rounds"] = sampled.rounds
        self._warn_if_idle(metrics)
        return metrics | _entropy(groups) | self._gaps(groups) | sampled.seconds

    def _warn_if_idle(self, metrics: dict[str, float]) -> None:
        all_dropped = self.objective.drop_truncated and metrics["truncated_share"] == 1
        self.idle_batches = self.idle_batches + 1 if all_dropped or metrics["no_spread_share"] == 1 else 0
        if self.idle_batches == IDLE_BATCHES:
            cause = (
                "every completion was cut off and dropped. Raise sampling.max_new_tokens"
                if all_dropped
                else "all completions of a prompt got the same reward. Read samples.jsonl; try a warm start, "
                "a partial reward, a higher sampling.temperature or a larger objective.group_size"
            )
            ranks.warn(f"This run is getting no gradient: for {self.idle_batches} batches in a row, {cause}.")
