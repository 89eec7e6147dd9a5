"""The episode, which is the one record of a completion from its prompt to its update."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor

from rl_dlm.episodes.examples import Example
from rl_dlm.estimators.plan import Plan
from rl_dlm.logs import LOSS_METRICS, without_clashes
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.rollout import Rollout

EpisodeMetrics = dict[str, float | None]


@dataclass
class Turn:
    """Holds one rollout of the model, whose prompt is all the ids before it, and what training adds to it."""

    rollout: Rollout
    advantages: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [response]
    is_trained: bool = False
    """Whether an update scores it. One that is known to have no gradient is skipped."""
    high_entropy: list[bool] | None = None  # [response], if the loss keeps only such tokens
    plan: Plan | None = None
    old: Tensor | None = None  # [scored], the log-probabilities under the weights that sampled it
    reference: Tensor | None = None  # [scored], those under the weights of step 0
    task: str | None = None
    """Its row's task. A turn holds it, since it is lent to another rank without its episode."""

    @property
    def advantage(self) -> float:
        """The advantage of the whole turn, which all of its tokens share."""
        return float(self.advantages[0])


@dataclass
class Episode:
    """Holds a row, the model's turns on it, and their grades. Each phase of a step fills in its own fields."""

    row: Row
    key: Key
    """The key of its random streams, which all episodes of its group share."""
    turns: list[Turn]
    reward: float | None = None
    """The weighted total, or None where no reward applied or one failed."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    correct: bool | None = None
    note: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def task(self) -> str | None:
        return self.turns[0].task

    @property
    def reply(self) -> Rollout:
        """The rollout of the last turn, which holds the answer."""
        return self.turns[-1].rollout

    def metrics(self) -> EpisodeMetrics:
        """Returns its numbers, under the names of their means. One that does not apply is None."""
        return {
            "reward": self.reward,
            **{f"reward/{name}": value for name, value in self.rewards.items()},
            "accuracy": self.correct,
            "completion_length": sum(len(turn.rollout.completion_ids) for turn in self.turns),
            "truncated_share": self.reply.truncated,
            "tokens_per_pass": self.reply.tokens_per_pass,
        }


Group = list[Episode]
"""The episodes of one prompt."""


def turns_of(episodes: Iterable[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def groups_of(examples: Mapping[Key, Example], rollouts: Sequence[Rollout]) -> list[Group]:
    """Makes an episode of each rollout. The rollouts come in the order of the examples, as many for each."""
    size, remaining = len(rollouts) // max(1, len(examples)), iter(rollouts)
    return [
        [Episode(row, key, [Turn(rollout, task=task)]) for rollout in islice(remaining, size)]
        for key, (row, _, task) in examples.items()
    ]


def grade(grader: Grader, groups: Sequence[Group], trainer_state: Any = None) -> dict[str, float]:
    """Gives each episode its rewards, and returns the metrics that the rewards logged."""
    if not (episodes := list(chain(*groups))):
        return {}
    replies, rows = [episode.reply for episode in episodes], [episode.row for episode in episodes]
    texts, ids = [reply.text for reply in replies], [reply.completion_ids for reply in replies]
    grades = grader.grade(rows, texts, ids, trainer_state, [reply.tokens_per_pass for reply in replies])
    for index, episode in enumerate(episodes):
        episode.reward, episode.correct, episode.note = grades.total[index], grades.correct[index], grades.notes[index]
        episode.rewards = {name: values[index] for name, values in grades.by_function.items()}
        episode.extras = {name: values[index] for name, values in grades.extras.items()}
    return without_clashes(grades.metrics, LOSS_METRICS, "extra")


def summarise(episodes: Sequence[EpisodeMetrics]) -> dict[str, float]:
    """Averages the episodes' metrics. One that applies to none of them is absent."""
    known = {name: [value for each in episodes if (value := each[name]) is not None] for name in episodes[0]}
    means = {name: sum(values) / len(values) for name, values in known.items() if values}
    return means | {"left_out": len(episodes) - len(known["reward"])}
