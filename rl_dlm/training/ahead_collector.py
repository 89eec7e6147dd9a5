"""The collector of `training.batches_ahead`: later batches are graded, and with vLLM sampled, during the update.

As batch n falls due, batch n + batches_ahead is started with the weights of that moment. The schedule depends on the
step alone, and never on what happens to be ready, so a run repeats and resumes. Each batch is scored before the weights
that drew it are replaced. Those are its old scores, so the loss's ratio corrects for the lag.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import ceil
from pathlib import Path

import numpy as np
from torch import Tensor

from rl_dlm.episodes import Example
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk_whole
from rl_dlm.estimators.config import ESTIMATORS
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.randomness import Key
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.training import ranks
from rl_dlm.training.ahead_file import Ahead, load_ahead, save_ahead
from rl_dlm.training.batch import Batch
from rl_dlm.training.config import DiffusionGRPOConfig
from rl_dlm.training.guards import naming_memory_keys
from rl_dlm.training.preemption import OutOfTime, countdown
from rl_dlm.training.rollout_collector import Group, RolloutCollector, Sampled
from rl_dlm.training.worker import RolloutWorker


@dataclass
class Unscored:
    """The one batch whose weights are still the policy's."""

    batch: Ahead
    finish_sampling: Callable[[], None]


def _masks(plans: Sequence[Plan]) -> list[list[tuple[int, list[int], list[int]]]]:
    return [[(view.start, view.ids.tolist(), view.scored.tolist()) for view in plan.views] for plan in plans]


class AheadCollector(RolloutCollector):
    def __init__(
        self, worker: RolloutWorker, scorer: Scorer, examples: Sequence[Example], config: DiffusionGRPOConfig
    ) -> None:
        super().__init__(worker, scorer, examples, config)
        self._started: dict[int, Ahead] = {}
        """By number, from the current batch on."""
        self._unscored: Unscored | None = None
        self._due, self._has_warned = 0, False

    def batch_for(self, step: int) -> Batch:
        batch = super().batch_for(step)
        return replace(batch, metrics={**batch.metrics, "staleness": step - batch.policy_version})

    def before_update(self) -> None:
        """Waits for the rollouts that a server is drawing, and scores them."""
        if (unscored := self._unscored) is None:
            return
        self._unscored, batch = None, unscored.batch
        ranks.halting_together(unscored.finish_sampling)
        keys, groups = self._rows(batch.number)[1], batch.groups()
        batch.gaps = self.sampler_gap(groups, keys)
        if batch.number:  # the first is trained on at once, and gets its old scores from that
            plans = ranks.halting_together(lambda: list(map(self._repeatable_plans, groups, keys)))
            passes = chunk_whole(chain(*plans), self.scorer.positions_per_pass)
            passes += [[]] * (ranks.maximum(len(passes)) - len(passes))
            scores = chain(*map(self._old_scores, passes))
            batch.plans, batch.old = plans, [[next(scores) for _ in group] for group in plans]

    def _repeatable_plans(self, rollouts: Sequence[Rollout], key: Key) -> list[Plan]:
        """A resume makes the plans again, so a user's estimator must give the same ones twice."""
        plans, name = self._plans(rollouts, key), self.config.estimator.name
        if name not in ESTIMATORS and _masks(plans) != _masks(self._plans(rollouts, key)):
            raise UserError(
                f"The estimator {name} gave other views when it was called again, so training.batches_ahead cannot "
                "score the old policy on the same masks. Draw only from its `rng` argument, and keep no state."
            )
        return plans

    def _warn_of_math_verify(self) -> None:
        """It raises off the main thread, and the usual reward around it turns every exception into a 0."""
        if "math_verify" in sys.modules and not self._has_warned:
            self._has_warned = True
            ranks.warn(
                "With training.batches_ahead, rewards run on another thread, where math-verify's timeouts raise. If a "
                "reward of yours calls it, pass parsing_timeout=None to parse and timeout_seconds=None to verify."
            )

    def _old_scores(self, plans: Sequence[Plan]) -> list[Tensor]:
        with naming_memory_keys("the update"):
            scores = self.worker.backend.infer(partial(self.scorer, plans))
        self.worker.meter.add_scoring(plans)
        return list(scores.split_by_plan(scores.log_probs))

    def _start(self, number: int, step: int) -> None:
        self.before_update()  # a server holds one version of the weights at a time
        examples, keys = self._rows(number)
        started = self.worker.start_sampling(self.config.sampling, examples, keys, self.objective.group_size)
        batch = self._started[number] = Ahead(number, step, self.objective.group_size, started.rollouts)
        self._unscored = Unscored(batch, started.finish)
        self._start_grading(batch)
        if self.config.sampling.engine != "vllm":
            self.before_update()

    def _start_grading(self, batch: Ahead) -> None:
        """A batch past the run's end is not graded. It is sampled so that a resume can extend the run exactly."""
        due = batch.number * self.objective.updates_per_batch
        if batch.grades is None and due < self.config.max_steps:
            batch.grades = self.worker.start_grading(self._rows(batch.number)[0], batch.rollouts, due)

    def _sample(self, number: int) -> tuple[Sampled, np.ndarray]:
        step, wanted = number * self.objective.updates_per_batch, self.config.prompts_per_step
        began = time.perf_counter()
        self._started, self._due = {n: batch for n, batch in self._started.items() if n >= number}, number
        for later in range(number, number + self.config.batches_ahead + 1):
            if later in self._started:
                self._start_grading(self._started[later])
            else:
                self._start(later, step)
        batch, sampled = self._started[number], time.perf_counter()
        assert batch.grades is not None
        graded = self.worker.gathered(batch.grades.result)
        self._warn_of_math_verify()
        groups = list(map(Group, graded.groups, self._rows(number)[1], ranks.shard(range(wanted))))
        seconds = {"seconds/rollout": sampled - began, "seconds/reward": time.perf_counter() - sampled}
        return Sampled(groups, graded, 1, seconds), np.ones(wanted, bool)

    def _policy_version(self, number: int) -> int:
        return max(0, number - self.config.batches_ahead) * self.objective.updates_per_batch

    def _plans_of(self, group: Group) -> list[Plan]:
        plans = self._started[self._due].plans
        return plans[group.place // ranks.world_size()] if plans else super()._plans_of(group)

    def _old(self, group: Group, index: int) -> Tensor | None:
        old = self._started[self._due].old
        return old[group.place // ranks.world_size()][index] if old else None

    def _gaps(self, groups: Sequence[Group]) -> dict[str, float]:
        return self._started[self._due].gaps

    def save(self, checkpoint: Path, step: int) -> None:
        super().save(checkpoint, step)
        # Rewards may draw from the global generators, which the checkpoint holds too. Preemption cannot wait for them.
        with suppress(OutOfTime), countdown.interruptible():
            self.worker.wait_for_grading()
        first = ceil(step / self.objective.updates_per_batch)
        save_ahead(
            checkpoint, [each for each in self._started.values() if each.number >= first and each.version < step]
        )

    def load(self, checkpoint: Path, step: int) -> None:
        super().load(checkpoint, step)
        stored = load_ahead(checkpoint, self.scorer.model.device, lambda number: self._rows(number)[0])
        self._started = {batch.number: batch for batch in stored}

    def close(self) -> None:
        self._started, self._unscored = {}, None
        self.worker.abandon_grading()
