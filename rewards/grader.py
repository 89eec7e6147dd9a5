"""Grades batches of completions with a weighted list of rewards."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, Self

from rl_dlm.errors import RewardError, excerpt
from rl_dlm.section import validated
from rl_dlm.user_functions import load_function

from .base import Failure, Reward, RewardInputs, Score, TaskGrader
from .cells import Row
from .code.grader import CodeGrader
from .config import OPTIONS, RewardConfig
from .formatting import FormatReward
from .matching import MatchGrader
from .math.grader import MathGrader
from .planning.countdown import CountdownGrader
from .planning.sudoku import SudokuGrader
from .plugins.function import FunctionReward
from .reasoning_gym.grader import ReasoningGymGrader
from .reward_model import RewardModel
from .speed import SpeedReward

logger = logging.getLogger(__name__)

Entry = RewardConfig | Mapping[str, Any] | str | Callable[..., Any]

_MAX_WARNINGS = 10
# Each builds a reward from its options and its timeout.
_BUILT_IN: dict[str, Callable[[Any, float | None], Reward]] = {
    "math": lambda _, timeout: MathGrader(timeout),
    "countdown": lambda *_: CountdownGrader(),
    "sudoku": lambda options, _: SudokuGrader(options),
    "code": CodeGrader,
    "match": lambda options, _: MatchGrader(options),
    "format": lambda options, _: FormatReward(options),
    "speed": lambda *_: SpeedReward(),
    "reward_model": lambda options, _: RewardModel(options),
    "reasoning_gym": ReasoningGymGrader,
}


@dataclass(frozen=True)
class Grades:
    """The rewards and verdicts of one batch. Every list has an entry per completion."""

    total: list[float | None]
    """The weighted sum of the rewards that apply. None if none does, or the sample is left out."""
    by_function: dict[str, list[float | None]]
    """Each reward before weighting."""
    correct: list[bool | None]
    """Whether every verdict on it is right, whatever the partial credit. None if there is none."""
    left_out: int
    """Samples on which a reward failed, or whose reference is malformed."""
    metrics: dict[str, float]
    """The mean of each metric that functions passed to `log_metric`."""
    extras: dict[str, list[Any]]
    """The columns that functions passed to `log_extra`."""
    notes: list[str | None]
    """Why a sample was left out, or why the task grader failed it, where there is more to say than "wrong"."""
    by_token: list[list[float] | None]
    """The total for each response token, where a reward gave a value for each."""


class Grader:
    """Runs a list of rewards and sums them by weight. A reward's failure never becomes a number to train on.

    When a reward fails on a sample, `on_error="stop"` raises RewardError, and "skip" leaves the sample out. A row
    whose reference is malformed, such as a gold that cannot be read, is always left out, with a warning.
    """

    def __init__(
        self,
        rewards: Sequence[Entry],
        on_error: Literal["stop", "skip"] = "stop",
        warn: bool = True,
    ) -> None:
        self._stop = on_error == "stop"
        self._rewards: dict[str, tuple[Reward, float]] = {}
        self._warn, self._warned = warn, set[str]()
        configs = [validated(RewardConfig, entry) for entry in rewards]
        built = [(self._reward(config), config.weight) for config in configs]
        built.sort(key=lambda pair: isinstance(pair[0], SpeedReward))
        if built and isinstance(built[-1][0], SpeedReward) and not any(reward.gives_verdicts for reward, _ in built):
            raise RewardError(
                "The speed reward is paid on correct answers. Add a task's grader, or your own with verdict: true."
            )
        for reward, weight in built:
            if isinstance(reward, TaskGrader):
                reward.peers = [other.name for other, _ in built]
            name, copies = reward.name, 1
            while name in self._rewards:
                copies += 1
                name = f"{reward.name}_{copies}"
            self._rewards[name] = reward, weight

    def _reward(self, config: RewardConfig) -> Reward:
        if isinstance(config.name, str) and config.name in OPTIONS:
            return _BUILT_IN[config.name](OPTIONS[config.name](**config.options), config.timeout)
        if isinstance(config.name, str):
            function, name = load_function(config.name), config.name.rpartition(":")[2]
        else:
            function = config.name
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        return FunctionReward(function, name, config, self._stop)

    @property
    def names(self) -> list[str]:
        return list(self._rewards)

    @property
    def gives_verdicts(self) -> bool:
        """Whether any reward says that a completion is right or wrong, which accuracy needs."""
        return any(reward.gives_verdicts for reward, _ in self._rewards.values())

    @property
    def functions(self) -> list[str]:
        """The names of the rewards that are a user's functions."""
        return [name for name, (reward, _) in self._rewards.items() if isinstance(reward, FunctionReward)]

    @property
    def on_main_thread(self) -> list[str]:
        """The names of the rewards that no other thread may run."""
        return [name for name, (reward, _) in self._rewards.items() if not reward.thread_safe]

    @property
    def weight_bytes(self) -> int:
        return sum(reward.weight_bytes for reward, _ in self._rewards.values())

    def load(self, device: Any, dtype: Any) -> None:
        """Loads any reward models beside a policy that has this torch device and dtype."""
        for reward, _ in self._rewards.values():
            reward.load(device, dtype)

    def check(self, rows: Sequence[Row], each_row: bool = True) -> None:
        """Raises RewardError for whatever would keep these rows from being graded. Call it before a model loads.

        Without `each_row`, single rows that are malformed or lack their columns are let through.
        """
        applies = {reward: reward.check(rows, each_row) for reward, _ in self._rewards.values()}
        graders = [reward for reward in applies if isinstance(reward, TaskGrader)]
        if not rows or not graders:
            return
        needs = "; ".join(f"{grader.name} needs {grader.columns}" for grader in graders)
        if not any(any(applies[grader]) for grader in graders):
            if owner := graders[0].leaves_to(rows[0]):
                raise RewardError(
                    f"These rows' `task` column gives them to the {owner} reward. List that one, or rename the column."
                )
            columns = excerpt(list(dict.fromkeys(key for row in rows for key in row)), 300)
            raise RewardError(
                f"No row has the columns of its reward: {needs}. The columns are {columns}. "
                "Rename or map the right one, or choose another reward."
            )
        for grader in graders:
            if not any(applies[grader]):
                logger.warning("The %s reward applies to none of these rows: it needs %s.", grader.name, grader.columns)
        # A format reward applies to every row, which must not hide a row that lacks its answer.
        found = zip(
            *(each for reward, each in applies.items() if not isinstance(reward, FormatReward | SpeedReward)),
            strict=True,
        )
        ungraded = [number for number, rewards in enumerate(found, 1) if each_row and not any(rewards)]
        for number in ungraded:
            # Published files in verl's layout have a few empty golds, which their users cannot fill in.
            if "reward_model" not in (row := rows[number - 1]):
                raise RewardError(
                    f"No reward applies to row {number} ({needs}): {excerpt(dict(row))}. "
                    "Fill in the row, remove it, or add the reward of its task."
                )
        if ungraded:
            logger.warning("%d rows have no gold, and are left out. The first is row %d.", len(ungraded), ungraded[0])

    def grade(
        self,
        rows: Sequence[Row],
        completions: Sequence[str],
        completion_ids: Sequence[Sequence[int]] | None = None,
        trainer_state: Any = None,
        tokens_per_pass: Sequence[float] = (),
        messages: Sequence[list[Any] | None] = (),
        environments: Sequence[Any] = (),
        rollouts: Sequence[Any] = (),
    ) -> Grades:
        """Grades each completion against its row, which holds `prompt` and every data column."""
        count = len(completions)
        if len(rows) != count:
            raise ValueError(f"Give one row per completion, not {len(rows)} for {count}.")
        correct: list[bool | None] = [None] * count
        inputs = RewardInputs(
            rows, completions, completion_ids, trainer_state, tokens_per_pass, correct, messages, environments, rollouts
        )
        started = [reward.start(inputs) for reward, _ in self._rewards.values()]
        total: list[float | None] = [None] * count
        notes: list[str | None] = [None] * count
        by_function: dict[str, list[float | None]] = {}
        failures: dict[int, str] = {}
        varying: list[list[list[float]]] = [[] for _ in rows]  # what each reward adds to a token, beyond its mean
        for (name, (_, weight)), finish in zip(self._rewards.items(), started, strict=True):
            values = by_function[name] = [None] * count
            for index, outcome in enumerate(finish()):
                if isinstance(outcome, Score):
                    values[index] = outcome.reward
                    total[index] = (total[index] or 0.0) + weight * outcome.reward
                    if outcome.by_token:
                        varying[index].append([weight * (each - outcome.reward) for each in outcome.by_token])
                    if outcome.correct is not None:
                        correct[index] = outcome.correct and correct[index] is not False
                        notes[index] = outcome.detail or notes[index]
                elif outcome is not None:
                    self._report(name, outcome, inputs, index)
                    failures[index] = f"{name}: {outcome.reason}"
        for index, reason in failures.items():
            total[index], notes[index] = None, reason
        finite = {name: list(filter(math.isfinite, values)) for name, values in inputs.metrics.items()}
        metrics = {name: fmean(values) for name, values in finite.items() if values}
        by_token = [
            [sum(added, mean) for added in zip(*parts, strict=True)] if parts and mean is not None else None
            for mean, parts in zip(total, varying, strict=True)
        ]
        return Grades(total, by_function, correct, len(failures), metrics, inputs.extras, notes, by_token)

    def _report(self, name: str, failure: Failure, inputs: RewardInputs, index: int) -> None:
        message = f"The reward {name} failed on sample {index + 1} of {len(inputs.rows)}: {failure.reason}"
        if self._stop and not failure.bad_row:
            raise RewardError(
                f"{message} Its prompt: {excerpt(inputs.rows[index].get('prompt', ''))}, "
                f"and its completion: {excerpt(inputs.texts[index])}."
            )
        if self._warn and failure.reason not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(failure.reason)
            logger.warning("%s Such samples are left out and counted.", message)

    def close(self) -> None:
        """Stops the worker processes. They start again if there is more to grade."""
        for reward, _ in self._rewards.values():
            reward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
