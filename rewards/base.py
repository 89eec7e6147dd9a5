"""The base classes of rewards. A reward takes a batch of completions, and gives an outcome for each."""

import copy
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from rl_dlm.errors import RewardError, excerpt

from .cells import Row

logger = logging.getLogger(__name__)

Problem = TypeVar("Problem")

# A `task` column that holds one of these names says which grader the row is for.
_GRADER_OF_TASK = {
    **dict.fromkeys(["math", "gsm8k", "math500"], "math"),
    **dict.fromkeys(["code", "humaneval", "mbpp"], "code"),
    "countdown": "countdown",
    "sudoku": "sudoku",
    "reasoning_gym": "reasoning_gym",
}


class UnreadableGold(RewardError):
    """A row's gold has no value to compare with. Published files have a few, so such rows are left out."""


class Score(NamedTuple):
    """One sample's reward. A task grader adds its verdict, and may say why the answer is wrong."""

    reward: float
    correct: bool | None = None
    detail: str | None = None
    by_token: Sequence[float] | None = None
    """A value for each response token, if the reward gave those. `reward` is their mean."""


class Failure(NamedTuple):
    """A sample that could not be graded. The cause is the row's reference if `bad_row`, else the reward itself."""

    reason: str
    bad_row: bool = False


Outcome = Score | Failure | None  # None: the reward does not apply
PASS, FAIL = Score(1.0, True), Score(0.0, False)


@dataclass
class RewardInputs:
    """A batch of completions with their rows. It also collects the metrics and columns that rewards log."""

    rows: Sequence[Row]
    texts: Sequence[str]
    ids: Sequence[Sequence[int]] | None = None
    trainer_state: Any = None
    tokens_per_pass: Sequence[float] = ()
    correct: Sequence[bool | None] = ()
    messages: Sequence[list[Any] | None] = ()
    """For an episode of several turns, all its messages after the prompt. `texts` has the last one's."""
    environments: Sequence[Any] = ()
    rollouts: Sequence[Any] = ()
    """Each completion's rollout, or a list of them for an episode's turns. Saved generations have none."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def response_length(self, index: int) -> int | None:
        if not self.rollouts:
            return None
        turns = self.rollouts[index] if isinstance(self.rollouts[index], list) else [self.rollouts[index]]
        return sum(len(rollout.response_ids) for rollout in turns)

    def messages_of(self, index: int) -> list[Any] | None:
        return copy.deepcopy(self.messages[index]) if self.messages else None


class Reward:
    """A built-in reward or a user's function."""

    name: str
    gives_verdicts = False
    """Whether it says that a completion is right or wrong."""
    thread_safe = True
    """Whether it gives the same outcomes on any thread, while the main one trains."""
    weight_bytes = 0
    """What it holds on the policy's device, once it is loaded."""

    def load(self, device: Any, dtype: Any) -> None:
        """Loads the reward's model, if it has one, beside a policy that has this torch device and dtype."""

    def check(self, rows: Sequence[Row], each_row: bool) -> list[bool]:
        """Returns whether the reward may apply to each row.

        Raises RewardError if it cannot work at all or, with `each_row`, if any row is malformed.
        """
        return [True] * len(rows)

    def start(self, inputs: RewardInputs) -> Callable[[], list[Outcome]]:
        """Starts any work that can overlap with other rewards, and returns a function that gives the outcomes."""
        raise NotImplementedError

    def close(self) -> None:
        """Stops the reward's worker processes, if it has any."""


class TaskGrader(Reward, Generic[Problem]):
    """A reward that decides whether a completion solves the problem in its row."""

    gives_verdicts = True
    columns: ClassVar[str]
    """The columns that the grader reads, as error messages name them."""
    peers: Collection[str] = ()
    """The names of the run's other rewards."""

    def read(self, row: Row) -> Problem | None:
        """Reads a row's problem, or returns None if it lacks the columns. Raises RewardError if they are malformed."""
        raise NotImplementedError

    def judge(self, problems: list[Problem], texts: list[str]) -> Sequence[Outcome]:
        """Grades each completion against its problem."""
        raise NotImplementedError

    def check(self, rows: Sequence[Row], each_row: bool) -> list[bool]:
        applies, unreadable = [], {}
        for number, row in enumerate(rows, 1):
            try:
                applies.append(self._problem(row) is not None)
            except UnreadableGold as error:
                unreadable[number] = error
                applies.append(True)
            except RewardError as error:
                if each_row:
                    raise RewardError(f"The {self.name} reward cannot use row {number}: {error}") from None
                applies.append(True)
        if unreadable and each_row:
            self._report_unreadable(unreadable, sum(applies))
        return applies

    def _report_unreadable(self, errors: dict[int, UnreadableGold], rows: int) -> None:
        first, *others = errors
        cause = f"In row {first}, {errors[first]}"
        if len(errors) == rows:
            raise RewardError(f"The {self.name} reward can read no row's gold. {cause} Map the right column.")
        also = f" The next rows are {excerpt(others)}." if others else ""
        logger.warning("The %s reward leaves out %d of %d rows. %s%s", self.name, len(errors), rows, cause, also)

    def start(self, inputs: RewardInputs) -> Callable[[], list[Outcome]]:
        return lambda: self._grade(inputs)

    def _grade(self, inputs: RewardInputs) -> list[Outcome]:
        outcomes: list[Outcome] = [None] * len(inputs.rows)
        problems: dict[int, Problem] = {}
        for index, row in enumerate(inputs.rows):
            try:
                if (problem := self._problem(row)) is not None:
                    problems[index] = problem
            except RewardError as error:
                outcomes[index] = Failure(str(error), bad_row=True)
        judged = self.judge(list(problems.values()), [inputs.texts[index] for index in problems])
        for index, outcome in zip(problems, judged, strict=True):
            outcomes[index] = outcome
        return outcomes

    def _problem(self, row: Row) -> Problem | None:
        return None if self.leaves_to(row) else self.read(row)

    def leaves_to(self, row: Row) -> str | None:
        """Returns the other grader that a row's `task` names. A grader of no task yields only to one in the run."""
        owner = _GRADER_OF_TASK.get(str(row.get("task")), self.name)
        return owner if owner != self.name and (self.name in _GRADER_OF_TASK or owner in self.peers) else None
