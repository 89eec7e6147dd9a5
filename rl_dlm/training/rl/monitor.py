"""Describes each new batch, and notices a run that gets no rewards or no gradient."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.records import sample_record
from rl_dlm.objectives.advantages import deviation, has_spread
from rl_dlm.recipe.config import Recipe
from rl_dlm.rewards.cells import is_chat
from rl_dlm.training.algorithm import Step
from rl_dlm.training.rl.batch import Batch
from rl_dlm.training.worker import RolloutWorker

IDLE_BATCHES = 3  # in a row, before a run warns of no gradient or stops for lack of rewards


@dataclass
class BatchMonitor:
    """Counts the batches since the run started, and the latest ones that could teach nothing."""

    recipe: Recipe
    worker: RolloutWorker
    batches: int = 0
    idle: int = 0
    ungraded: int = 0
    values: dict[str, set[float | None]] = field(default_factory=dict)
    """By metric, what each reward has paid in the run's first batches."""

    def restore(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Counts the batches in a run's metrics, so that a resumed run stops where an unbroken one would."""
        self.batches = self.ungraded = 0
        for line in lines:
            if "no_spread_share" in line:
                self._count("reward" in line)

    def _count(self, is_graded: bool) -> None:
        self.batches, self.ungraded = self.batches + 1, 0 if is_graded else self.ungraded + 1

    def _is_last(self, batch: Batch) -> bool:
        return (batch.number + 1) * self.recipe.rl.updates_per_batch >= self.recipe.training.max_steps

    def require_rewards(self, batch: Batch) -> None:
        """Stops a run in which no sample gets a reward: in several batches in a row, or in all since it started."""
        self._count(not np.isnan(batch.summary.rewards).all())
        if self.ungraded >= IDLE_BATCHES or (self._is_last(batch) and self.ungraded == self.batches):
            notes = ranks.gather([episode.note for episode in chain(*batch.groups[:1])])
            cause = next(filter(None, chain(*notes)), f"{', '.join(self.worker.grader.names)} returned None.")
            self.batches = self.ungraded = 0
            raise ranks.Halt(f"No sample could be graded, so nothing is being trained. The cause: {cause}")

    def describe(self, batch: Batch) -> Step:
        """Returns the global batch's metrics, of all that was sampled, and the records of this rank's first group."""
        rewards, tokenizer = batch.summary.rewards, self.worker.backend.policy.tokenizer
        metrics = batch.summary.metrics | {"reward_std": deviation(rewards)}
        metrics["no_spread_share"] = float(np.mean([not has_spread(group) for group in rewards]))
        if self.recipe.rl.dynamic_sampling:
            metrics["sampling_rounds"] = batch.rounds
        entropies = [value for turn in batch.turns for value in turn.rollout.entropies]
        if (sums := ranks.add_up({"nats": sum(entropies), "tokens": len(entropies)}))["tokens"]:
            metrics["entropy"] = sums["nats"] / sums["tokens"]
        self._warn_if_idle(metrics)
        self._warn_if_constant(batch)
        records = [
            sample_record(episode, "train", tokenizer) | {"advantage": episode.turns[-1].advantage}
            for episode in chain(*batch.groups[:1])
        ]
        return Step(metrics | batch.gaps, records)

    def _warn_if_constant(self, batch: Batch) -> None:
        """Names each reward that has paid one value alone, which the other rewards' spread would hide."""
        grader = self.worker.grader
        if self.batches > IDLE_BATCHES:
            return
        for name in grader.names:
            paid = self.values.setdefault(name, set())
            paid.update(episode[f"reward/{name}"] for episode in chain(*batch.summary.groups))
            if len(numbers := paid - {None}) == 1 and (self.batches == IDLE_BATCHES or self._is_last(batch)):
                advice = "Read samples.jsonl to see why."
                if name in grader.functions and any(is_chat(group[0].row["prompt"]) for group in batch.groups):
                    advice = "The prompts are chats, so it gets messages: a text is `completion[0]['content']`."
                ranks.warn(f"The reward {name} has never varied: it has paid every sample {numbers.pop():g}. {advice}")

    def _warn_if_idle(self, metrics: dict[str, float]) -> None:
        all_dropped = self.recipe.rl.drop_truncated and metrics["truncated_share"] == 1
        self.idle = self.idle + 1 if all_dropped or metrics["no_spread_share"] == 1 else 0
        if self.idle == IDLE_BATCHES:
            cause = (
                "every completion was cut off and dropped. Raise sampling.max_new_tokens"
                if all_dropped
                else "all completions of a prompt got the same reward. Read samples.jsonl; try a warm start, "
                "a partial reward, a higher sampling.temperature or a larger objective.group_size"
            )
            ranks.warn(f"This run is getting no gradient: for {self.idle} batches in a row, {cause}.")
