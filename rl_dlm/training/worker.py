"""Samples and grades this rank's prompts. The rollouts stay on it, and only their metrics reach other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from transformers import TrainerState

from rl_dlm.episodes import Episode, EpisodeMetrics, Example, grade, summarise
from rl_dlm.randomness import Key
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.samplers import make_sampler
from rl_dlm.training import ranks
from rl_dlm.training.backend import Backend
from rl_dlm.training.guards import naming_memory_keys
from rl_dlm.training.usage import UsageMeter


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

    def sample(
        self, config: SamplingConfig, examples: Sequence[Example], keys: Sequence[Key], count: int, grouped: bool
    ) -> list[Rollout]:
        with naming_memory_keys("sampling"), self.backend.sampling_weights(config) as max_over_ranks:
            sampler = make_sampler(self.backend.policy, config, max_over_ranks, grouped)
            rollouts = self.backend.infer(partial(sampler.sample, [each.prompt_ids for each in examples], keys, count))
        self.meter.add_rollouts(rollouts, config)
        return rollouts

    def grade(self, examples: Sequence[Example], rollouts: Sequence[Rollout]) -> Graded:
        groups, own_logs = ranks.halting_together(lambda: grade(self.grader, examples, rollouts, self.state))
        global_groups = ranks.unshard([[episode.metrics() for episode in group] for group in groups])
        return Graded(groups, global_groups, ranks.gather(own_logs))
