"""Describes each new batch, and notices a run that gets no rewards or no gradient."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.records import sample_record
from rl_dlm.objectives.advantages import deviation, has_spread
from rl_dlm.recipe.config import Recipe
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

    def require_rewards(self, batch: Batch) -> None:
        """Stops a run in which no sample gets a reward: in several batches in a row, or in all since it started."""
        self.batches += 1
        self.ungraded = self.ungraded + 1 if np.isnan(batch.summary.rewards).all() else 0
        is_last = (batch.number + 1) * self.recipe.rl.updates_per_batch >= self.recipe.training.max_steps
        if self.ungraded >= IDLE_BATCHES or (is_last and self.ungraded == self.batches):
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
        records = [
            sample_record(episode, "train", tokenizer) | {"advantage": episode.turns[-1].advantage}
            for episode in chain(*batch.groups[:1])
        ]
        return Step(metrics | batch.gaps, records)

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
