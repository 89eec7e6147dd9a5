"""Samples and grades this rank's prompts. It keeps the episodes, and tells the other ranks their metrics."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean
from typing import TypeVar

import numpy as np
from transformers import TrainerState

from rl_dlm.background import already, in_background
from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import TOKEN_DEVIATION, EpisodeMetrics, Group, grade, summarise
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.logs import of_task
from rl_dlm.objectives.advantages import has_spread
from rl_dlm.randomness import Key
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import Sampler, Started, make_sampler
from rl_dlm.training.backends.base import Backend
from rl_dlm.training.backends.memory import explain_oom
from rl_dlm.training.metrics.usage import UsageMeter

T = TypeVar("T")


@dataclass(frozen=True)
class Summary:
    """Holds what every rank knows of the episodes that all of them have graded."""

    keys: list[Key] = field(default_factory=list)
    groups: list[list[EpisodeMetrics]] = field(default_factory=list)
    """The metrics of each group's episodes, in the order of `keys`."""
    tasks: list[str | None] = field(default_factory=list)
    logs: list[dict[str, float]] = field(default_factory=list)
    """What the rewards logged, in each call on each rank."""

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.keys + other.keys, self.groups + other.groups, self.tasks + other.tasks, self.logs + other.logs
        )

    def figures(self, measure: Callable[["Summary"], Mapping[str, float]]) -> dict[str, float]:
        """Measures all groups together, and then each task's, with their number as `rows`."""
        figures = dict(measure(self))
        for task in sorted(set(filter(None, self.tasks))):
            own = Summary(groups=[group for group, each in zip(self.groups, self.tasks, strict=True) if each == task])
            figures |= of_task(task, {**measure(own), "rows": len(own.groups)})
        return figures

    @property
    def rewards(self) -> np.ndarray:
        """The rewards as [groups, group_size], with NaN where there is none."""
        return np.array([[episode["reward"] for episode in group] for group in self.groups], dtype=float)

    @property
    def spreads(self) -> np.ndarray:
        """Marks the [groups] whose rewards differ, between completions or between a completion's tokens."""
        by_token = [any(episode[TOKEN_DEVIATION] for episode in group) for group in self.groups]
        return np.array(list(map(has_spread, self.rewards)), bool) | np.array(by_token, bool)

    @property
    def metrics(self) -> dict[str, float]:
        """The means over all episodes, and those of the logs."""
        logged = {name: fmean(each[name] for each in self.logs if name in each) for log in self.logs for name in log}
        return logged | summarise(list(chain(*self.groups)))


@dataclass
class RolloutWorker:
    """Samples and grades. Its methods are called on every rank, also on one that has no prompts."""

    backend: Backend
    source: EpisodeSource
    grader: Grader
    state: TrainerState
    """Rewards are given it as `trainer_state`."""
    meter: UsageMeter
    grading: Future[dict[str, float]] = field(default_factory=lambda: already({}))
    """The last grading that was handed to the background, where batches are graded one after another."""

    def _with_sampler(self, work: Callable[[Sampler], T], config: SamplingConfig, grouped: bool) -> T:
        with explain_oom("sampling"), self.backend.sampling_weights(config) as max_over_ranks:
            return self.backend.infer(partial(work, make_sampler(self.backend.policy, config, max_over_ranks, grouped)))

    def sample(self, config: SamplingConfig, examples: Mapping[Key, Example], count: int, grouped: bool) -> list[Group]:
        """Draws a group of `count` episodes for each example."""
        episodes = ranks.sync_errors(partial(self.source.begin, examples, count))
        turns = self._with_sampler(episodes.sample, config, grouped)
        self.meter.add_rollouts(list(chain(*turns)), config)
        return ranks.sync_errors(partial(episodes.groups, turns))

    def start(
        self, config: SamplingConfig, examples: Mapping[Key, Example], count: int
    ) -> tuple[Started, Future[list[Group]]]:
        """Begins to draw groups for training. Only a server does so in the background."""
        episodes = ranks.sync_errors(partial(self.source.begin, examples, count))
        started = self._with_sampler(episodes.start, config, grouped=True)
        return started, in_background(lambda: episodes.groups(started.turns.result()))

    def reward(self, groups: Sequence[Group], grading: Future[dict[str, float]] | None = None) -> Summary:
        """Grades the groups, or waits for their `grading`, and tells all ranks their metrics or their failure."""

        def grade_now() -> dict[str, float]:
            wait([self.grading])  # a failure there is raised only when its batch falls due
            return grade(self.grader, groups, self.state)

        logs = ranks.sync_errors(grading.result if grading else grade_now)
        told = ranks.unshard([(group[0].key, [each.metrics() for each in group], group[0].task) for group in groups])
        keys, metrics, tasks = [each[0] for each in told], [each[1] for each in told], [each[2] for each in told]
        return Summary(keys, metrics, tasks, ranks.gather(logs))
