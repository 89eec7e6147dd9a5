"""Samples and grades this rank's prompts. The rollouts stay on it, and only their metrics reach other ranks."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from transformers import TrainerState

from rl_dlm.background import already, in_background
from rl_dlm.episodes import Episode, EpisodeMetrics, Example, grade, summarise
from rl_dlm.randomness import Key
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.vllm.client import Started, VllmSampler
from rl_dlm.samplers import make_sampler
from rl_dlm.training import ranks
from rl_dlm.training.backend import Backend
from rl_dlm.training.guards import naming_memory_keys
from rl_dlm.training.usage import UsageMeter

Grades = tuple[list[list[Episode]], dict[str, float]]
"""A rank's groups, and what its rewards logged."""


@dataclass(frozen=True)
class Graded:
    groups: list[list[Episode]] = field(default_factory=list)
    """This rank's."""
    global_groups: list[list[EpisodeMetrics]] = field(default_factory=list)
    """The metrics of every rank's episodes, in the order of the prompts."""
    logs: list[dict[str, float]] = field(default_factory=list)
    """What the rewards logged, in each call on each rank."""

    def __add__(self, other: "Graded") -> "Graded":
        return Graded(self.groups + other.groups, self.global_groups + other.global_groups, self.logs + other.logs)

    @property
    def metrics(self) -> dict[str, float]:
        """The means over all episodes, and those of the logs."""
        logged = {name: fmean(each[name] for each in self.logs if name in each) for log in self.logs for name in log}
        return logged | summarise([each for group in self.global_groups for each in group])


@dataclass
class RolloutWorker:
    """Its methods are called on every rank, also on one that has no prompts."""

    backend: Backend
    grader: Grader
    state: TrainerState
    """Rewards are given it as `trainer_state`."""
    meter: UsageMeter
    _grading: Future[Grades] = field(default_factory=lambda: already(([], {})))
    """The last batch that was handed to the background, where batches are graded one after another."""
    _abandoned: threading.Event = field(default_factory=threading.Event)

    def sample(
        self, config: SamplingConfig, examples: Sequence[Example], keys: Sequence[Key], count: int, grouped: bool
    ) -> list[Rollout]:
        with naming_memory_keys("sampling"), self.backend.sampling_weights(config) as max_over_ranks:
            sampler = make_sampler(self.backend.policy, config, max_over_ranks, grouped)
            rollouts = self.backend.infer(partial(sampler.sample, [each.prompt_ids for each in examples], keys, count))
        self.meter.add_rollouts(rollouts, config)
        return rollouts

    def start_sampling(
        self, config: SamplingConfig, examples: Sequence[Example], keys: Sequence[Key], count: int
    ) -> Started:
        """Samples groups for training. Only a server does so in the background."""
        if config.engine != "vllm":
            return Started(already(self.sample(config, examples, keys, count, grouped=True)), lambda: None)
        with self.backend.sampling_weights(config):
            sampler = VllmSampler(self.backend.policy, config, grouped=True)
            requests = sampler.requests([each.prompt_ids for each in examples], keys, count)
            return self.backend.infer(partial(sampler.start, requests))

    def grade(self, examples: Sequence[Example], rollouts: Sequence[Rollout]) -> Graded:
        def work() -> Grades:
            self.wait_for_grading()
            return grade(self.grader, examples, rollouts, self.state)

        return self.gathered(work)

    def gathered(self, own_grades: Callable[[], Grades]) -> Graded:
        """Gets this rank's grades, and tells all ranks their metrics, or their failure."""
        groups, own_logs = ranks.halting_together(own_grades)
        global_groups = ranks.unshard([[episode.metrics() for episode in group] for group in groups])
        return Graded(groups, global_groups, ranks.gather(own_logs))

    def start_grading(self, examples: Sequence[Example], rollouts: Future[list[Rollout]], step: int) -> Future[Grades]:
        """Grades in the background. Rewards see a copy of the trainer's state, at the `step` that the batch is for."""
        state = replace(
            self.state, global_step=step, epoch=step / self.state.max_steps, log_history=[*self.state.log_history]
        )
        earlier, abandoned = self._grading, self._abandoned

        def work() -> Grades:
            earlier.result()  # after a failure, nothing more is graded
            sampled = rollouts.result()
            if abandoned.is_set():
                raise CancelledError
            return grade(self.grader, examples, sampled, state)

        self._grading = in_background(work)
        return self._grading

    def wait_for_grading(self) -> None:
        """Waits until the background is idle. A failure there is raised only when its batch falls due."""
        wait([self._grading])

    def abandon_grading(self) -> None:
        self._abandoned.set()
        self._grading, self._abandoned = already(([], {})), threading.Event()
