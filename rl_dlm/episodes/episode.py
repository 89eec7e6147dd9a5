"""The episode, which is the one record of a completion from its prompt to its update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import pstdev
from typing import Any

import numpy as np
from torch import Tensor

from rl_dlm.data.chats import Chat
from rl_dlm.estimators.plan import Plan
from rl_dlm.logs import LOSS_METRICS, without_clashes
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.rollout import Rollout

EpisodeMetrics = dict[str, float | None]
TOKEN_DEVIATION = "reward_std_by_token"
CALLS, FAILURES = "tools/call_frequency", "tools/failure_frequency"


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
    """Its row's task."""


@dataclass
class Episode:
    """Holds a row, the model's turns on it, and their grades. Each phase of a step fills in its own fields."""

    row: Row
    key: Key
    """The key of its random streams, which all episodes of its group share."""
    turns: list[Turn]
    messages: Chat | None = None
    """All that follows the prompt, ending in the model's last turn. None unless the recipe has `turns`."""
    counts: dict[str, int] = field(default_factory=dict)
    """Its calls, its failures and the limit that ended it, by the names of their metrics."""
    environment: Any = None
    """Its instance of the user's environment. The next batch resets it."""
    reward: float | None = None
    """The weighted total, or None where no reward applied or one failed."""
    token_rewards: list[float] | None = None
    """That total for each response token, if a reward gave a value for each. `reward` is their mean."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    correct: bool | None = None
    note: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def task(self) -> str | None:
        return self.turns[0].task

    @property
    def rollouts(self) -> Rollout | list[Rollout]:
        """What a user's function gets for it: its rollout, or in a run with `turns` a list of them."""
        return [turn.rollout for turn in self.turns] if self.messages else self.reply

    @property
    def response_length(self) -> int:
        return sum(len(turn.rollout.response_ids) for turn in self.turns)

    @property
    def token_advantages(self) -> np.ndarray:
        """The advantages of all its turns' tokens. To a loss, those turns are one completion."""
        return np.concatenate([turn.advantages for turn in self.turns])

    @property
    def advantage(self) -> float:
        """The mean of its tokens' advantages, which is exactly theirs if they share one."""
        values = self.token_advantages
        return float(values[0] + (values - values[0]).mean())

    @property
    def reply(self) -> Rollout:
        """The rollout of the last turn, which holds the answer."""
        return self.turns[-1].rollout

    @property
    def text(self) -> str:
        """The last turn's text, without any calls. This is what graders read."""
        return self.messages[-1]["content"] if self.messages and "tool_calls" in self.messages[-1] else self.reply.text

    @property
    def ids(self) -> list[int]:
        """All ids after the prompt, those of tools' results included."""
        return self.reply.prompt_ids[len(self.turns[0].rollout.prompt_ids) :] + self.reply.completion_ids

    @property
    def passes(self) -> float:
        return sum(turn.rollout.passes + turn.rollout.extra_passes for turn in self.turns)

    @property
    def tokens_per_pass(self) -> float:
        return self.response_length / self.passes

    def metrics(self) -> EpisodeMetrics:
        """Returns its numbers, under the names of their means. One that does not apply is None."""
        return {
            "reward": self.reward,
            **{f"reward/{name}": value for name, value in self.rewards.items()},
            TOKEN_DEVIATION: pstdev(self.token_rewards) if self.token_rewards else None,
            "accuracy": self.correct,
            "completion_length": sum(len(turn.rollout.completion_ids) for turn in self.turns),
            "truncated_share": self.reply.truncated,
            "tokens_per_pass": self.tokens_per_pass,
            **({"turns": len(self.turns), **self.counts} if self.messages else {}),
        }


Group = list[Episode]
"""The episodes of one prompt."""


def turns_of(episodes: Iterable[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def plans_of(turns: Iterable[Turn]) -> list[Plan]:
    return [turn.plan for turn in turns if turn.plan]


def grade(grader: Grader, groups: Sequence[Group], trainer_state: Any = None) -> dict[str, float]:
    """Gives each episode its rewards, and returns the metrics that the rewards logged."""
    if not (episodes := list(chain(*groups))):
        return {}
    rows, texts, ids, speeds, messages, environments, rollouts = (
        [getattr(episode, name) for episode in episodes]
        for name in ("row", "text", "ids", "tokens_per_pass", "messages", "environment", "rollouts")
    )
    grades = grader.grade(rows, texts, ids, trainer_state, speeds, messages, environments, rollouts)
    for index, episode in enumerate(episodes):
        episode.reward, episode.correct, episode.note = grades.total[index], grades.correct[index], grades.notes[index]
        episode.token_rewards = grades.by_token[index]
        episode.rewards = {name: values[index] for name, values in grades.by_function.items()}
        episode.extras = {name: values[index] for name, values in grades.extras.items()}
    return without_clashes(grades.metrics, LOSS_METRICS, "extra")


def summarise(episodes: Sequence[EpisodeMetrics]) -> dict[str, float]:
    """Averages the episodes' metrics. One that applies to none of them is absent."""
    known = {name: [value for each in episodes if (value := each[name]) is not None] for name in episodes[0]}
    means = {name: sum(values) / len(values) for name, values in known.items() if values}
    if means.get(CALLS):
        means[FAILURES] /= means[CALLS]  # as in TRL, it is a share of the calls
    has_rewards = any(name.startswith("reward/") for name in known)
    return means | ({"left_out": len(episodes) - len(known["reward"])} if has_rewards else {})
