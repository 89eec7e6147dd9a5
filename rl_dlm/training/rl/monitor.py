"""Describes each new batch, and notices a run whose rewards are missing or constant."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import FAILURES
from rl_dlm.episodes.records import sample_record
from rl_dlm.logs import task_metric
from rl_dlm.objectives.advantages import deviation
from rl_dlm.recipe.config import Recipe
from rl_dlm.rewards.cells import is_chat
from rl_dlm.training.algorithm import Step
from rl_dlm.training.data_order import DataOrder
from rl_dlm.training.rl.batch import Batch
from rl_dlm.training.worker import RolloutWorker, Summary

IDLE_BATCHES = 3  # in a row, before a run warns of no gradient or stops for lack of rewards


def _of_rewards(summary: Summary, compares: bool) -> dict[str, float]:
    """Returns the means of a batch, and how its rewards spread. `compares` says whether a group's are compared."""
    no_spread = ~summary.spreads
    metrics = summary.metrics
    metrics |= {"reward_std": deviation(summary.rewards)} if compares or "reward" in metrics else {}
    return metrics | ({"no_spread_share": float(np.mean(no_spread))} if compares else {})


def _entropies(batch: Batch) -> dict[str, float]:
    """Returns the mean entropy of all ranks' tokens, and of each task's."""
    nats, tokens = dict[str, float](), Counter[str]()
    for turn in batch.turns:
        for name in ["entropy", task_metric(turn.task, "entropy")] if turn.task else ["entropy"]:
            nats[name] = sum(turn.rollout.entropies, nats.get(name, 0.0))
            tokens[name] += len(turn.rollout.entropies)
    totals = ranks.add_up(nats)
    return {name: totals[name] / count for name, count in ranks.add_up(tokens).items() if count}


@dataclass
class BatchMonitor:
    """Counts the batches since the run started, and the latest ones that could teach nothing."""

    recipe: Recipe
    worker: RolloutWorker
    order: DataOrder
    batches: int = 0
    dropped: int = 0
    ungraded: int = 0
    has_told_of_tools: bool = False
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
        return self.order.step_of(batch.number + 1) >= self.recipe.training.max_steps

    def require_rewards(self, batch: Batch) -> None:
        """Stops a run in which no sample gets a reward: in several batches in a row, or in all since it started."""
        needs_rewards = self.recipe.rl.uses_rewards or self.recipe.rl.correct_only
        self._count(not (needs_rewards and np.isnan(batch.summary.rewards).all()))
        if self.ungraded >= IDLE_BATCHES or (self._is_last(batch) and self.ungraded == self.batches):
            notes = ranks.gather([episode.note for episode in chain(*batch.groups[:1])])
            cause = next(filter(None, chain(*notes)), f"{', '.join(self.worker.grader.names)} returned None.")
            self.batches = self.ungraded = 0
            raise ranks.Halt(f"No sample could be graded, so nothing is being trained. The cause: {cause}")

    def describe(self, batch: Batch) -> Step:
        """Returns the global batch's metrics, of all that was sampled, and the records of this rank's first group."""
        metrics, tokenizer = (
            batch.summary.figures(partial(_of_rewards, compares=self.recipe.rl.uses_rewards)),
            self.worker.backend.policy.tokenizer,
        )
        if self.recipe.rl.dynamic_sampling:
            metrics["sampling_rounds"] = batch.rounds
        metrics |= _entropies(batch)
        self._warn_if_all_dropped(metrics)
        self._warn_if_constant(batch)
        self._warn_if_tools_fail(metrics)
        records = [
            sample_record(episode, "train", tokenizer) | {"advantage": episode.advantage}
            for episode in chain(*batch.groups[:1])
        ]
        return Step(metrics | batch.gaps, records)

    def _warn_if_constant(self, batch: Batch) -> None:
        """Names each reward that has paid one value alone, which the other rewards' spread would hide."""
        grader = self.worker.grader
        if self.batches > IDLE_BATCHES or not self.recipe.rl.uses_rewards:
            return
        for name in grader.names:
            paid = self.values.setdefault(name, set())
            paid.update(episode[f"reward/{name}"] for episode in chain(*batch.summary.groups))
            if len(numbers := paid - {None}) == 1 and (self.batches == IDLE_BATCHES or self._is_last(batch)):
                advice = "Read samples.jsonl to see why."
                if name in grader.functions and any(is_chat(group[0].row["prompt"]) for group in batch.groups):
                    advice = "The prompts are chats, so it gets messages: a text is `completion[0]['content']`."
                ranks.warn(f"The reward {name} has never varied: it has paid every sample {numbers.pop():g}. {advice}")

    def _warn_if_tools_fail(self, metrics: Mapping[str, float]) -> None:
        """Tells of a tool that cannot work at all, whose errors only the model would see."""
        if metrics.get(FAILURES) == 1 and not self.has_told_of_tools:
            self.has_told_of_tools = True
            ranks.warn(
                "Every call of a tool failed in this batch. samples.jsonl has the errors that the model got. A tool "
                "that uses signals, or objects bound to the main thread, needs turns.thread_safe=false."
            )

    def _warn_if_all_dropped(self, metrics: Mapping[str, float]) -> None:
        cause = None
        if self.recipe.rl.drop_truncated and metrics["truncated_share"] == 1:
            cause = "cut off and dropped. Raise sampling.max_new_tokens"
        elif self.recipe.rl.correct_only and not metrics.get("accuracy"):
            cause = "wrong and dropped. Remove objective.correct_only, or start from a model that solves the task"
        self.dropped = self.dropped + 1 if cause else 0
        if self.dropped == IDLE_BATCHES:
            ranks.warn(
                f"This run is getting no gradient: for {self.dropped} batches in a row, every completion was {cause}."
            )
