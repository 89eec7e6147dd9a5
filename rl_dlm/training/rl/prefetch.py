"""The RL of `training.batches_ahead`: later batches are graded, and on a server sampled, during the update.

As batch n falls due, batch n + batches_ahead is started with the weights of that moment. The schedule depends on the
step alone, and never on what happens to be ready, so a run repeats and resumes. Each batch is scored before the weights
that drew it are replaced. Those are its old scores, so the loss's ratio corrects for the lag.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from torch import Tensor

from rl_dlm.background import already, in_background
from rl_dlm.distributed import ranks
from rl_dlm.distributed.preemption import OutOfTime, countdown
from rl_dlm.episodes.episode import Group, grade, plans_of
from rl_dlm.estimators.plan import Plan
from rl_dlm.rollout.sampler import Started
from rl_dlm.training.algorithm import Notify, Step
from rl_dlm.training.backends.memory import explain_oom
from rl_dlm.training.rl.batch import Batch
from rl_dlm.training.rl.policy_gradient import PolicyGradient
from rl_dlm.training.rl.scoring import by_plan
from rl_dlm.training.setup import Setup
from rl_dlm.training.worker import Summary


class PrefetchingPolicyGradient(PolicyGradient):
    """Takes each batch from those that were started earlier, and starts a later one."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._batches: dict[int, Batch] = {}
        """The batches that have been started, from the current one on."""
        self._grading: dict[int, Future[dict[str, float]]] = {}
        self._unscored: tuple[Batch, Started, Future[list[Group]]] | None = None
        """The one batch whose weights are still the policy's."""
        self._closed = threading.Event()
        if names := self.worker.grader.on_main_thread:
            ranks.warn(
                f"Grading will not overlap the update, since {', '.join(names)} must run on the main thread. Give "
                "a reward's entry `thread_safe: true` if it uses no signals, thread-bound state or redirected output."
            )

    def _sampled_at(self, number: int) -> int:
        """Returns the optimiser step of the policy that samples this batch."""
        return self.order.step_of(max(self.order.origin.number, number - self.recipe.training.batches_ahead))

    def step(self, step: int, notify: Notify) -> Step:
        made = super().step(step, notify)
        return made._replace(metrics=made.metrics | {"staleness": step - self._sampled_at(self.batch.number)})

    def sample(self, batch: Batch, indices: range) -> list[Group]:
        self._batches = {number: each for number, each in self._batches.items() if number >= batch.number}
        for number in range(batch.number, batch.number + self.recipe.training.batches_ahead + 1):
            if number not in self._batches:
                self._start(number, indices)
            elif number not in self._grading:
                self._start_grading(self._batches[number], already(self._batches[number].groups))
        batch.gaps, batch.rows = self._batches[batch.number].gaps, self._batches[batch.number].rows
        return self._batches[batch.number].groups

    def reward(self, batch: Batch, groups: Sequence[Group]) -> Summary:
        if batch.number in self._grading:
            return self.worker.reward(groups, self._grading.pop(batch.number))
        logs = self._batches[batch.number].reward_logs  # a checkpoint may hold it graded
        return self.worker.reward(groups, None if logs is None else already(logs))

    def _start(self, number: int, indices: range) -> None:
        self.before_update()  # a server holds one version of the weights at a time
        examples = self.draw(batch := Batch(number), indices)
        started, groups = self.worker.start(self.recipe.sampling, examples, self.recipe.rl.group_size)
        self._batches[number], self._unscored = batch, (batch, started, groups)
        self._start_grading(batch, groups)
        if not self.recipe.sampling.section.is_remote:
            self.setup.meter.add_rollouts(list(chain(*started.turns.result())), self.recipe.sampling)
            self.before_update()

    def _start_grading(self, batch: Batch, groups: Future[list[Group]]) -> None:
        """Grades in the background. Rewards see a copy of the trainer's state, at the step that the batch is for."""
        state, step = self.setup.state, self.order.step_of(batch.number)
        if step >= state.max_steps:  # it is sampled only so that a resume can extend the run exactly
            return
        if self.worker.grader.on_main_thread:  # it is graded when it falls due
            return
        state = replace(state, global_step=step, epoch=step / state.max_steps, log_history=[*state.log_history])
        earlier, closed = self.worker.grading, self._closed

        def work() -> dict[str, float]:
            earlier.result()  # after a failure, nothing more is graded
            sampled = groups.result()
            if closed.is_set():
                raise CancelledError
            if batch.reward_logs is None:
                batch.reward_logs = grade(self.worker.grader, sampled, state)
            return batch.reward_logs

        self._grading[batch.number] = self.worker.grading = in_background(work)

    def before_update(self) -> None:
        """Waits for the rollouts that a server is drawing, and scores them."""
        if self._unscored is None:
            return
        (batch, started, groups), self._unscored = self._unscored, None
        ranks.sync_errors(started.finish)
        batch.groups = ranks.sync_errors(groups.result)
        batch.gaps = self.sampler_gap(batch.groups)
        if batch.number:  # the first is trained on at once, and gets its old scores from that
            self.plan(batch.groups)
            passes = self.agreed_passes(plans_of(batch.turns))
            for turn, log_probs in zip(batch.turns, chain(*map(self._old_scores, passes)), strict=True):
                turn.old = log_probs

    def _old_scores(self, plans: Sequence[Plan]) -> Sequence[Tensor]:
        self.setup.meter.add_scoring(plans)
        with explain_oom("the update"):
            return by_plan(self.backend.infer(partial(self.sampler_gap.scorer, plans)))

    def unfinished_batches(self, step: int) -> list[Batch]:
        # Rewards may draw from the global generators, which the checkpoint holds too. Preemption cannot wait for them.
        with suppress(OutOfTime), countdown.interruptible():
            wait([self.worker.grading])
        later = [
            batch
            for number, batch in self._batches.items()
            if self._sampled_at(number) < step <= self.order.step_of(number)
        ]
        return super().unfinished_batches(step) + later

    def restore(self, batches: dict[int, Batch], step: int) -> None:
        super().restore(batches, step)
        self._batches = batches

    def close(self) -> None:
        self._closed.set()
        self._batches, self._grading, self._unscored = {}, {}, None
        self.worker.grading, self._closed = already({}), threading.Event()
