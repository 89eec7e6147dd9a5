"""The `reasoning_gym` reward: 1 if the task's own grader gives the answer a full score."""

from collections.abc import Sequence

from rl_dlm.errors import RewardError, excerpt

from ..base import PASS, Failure, Outcome, Score, TaskGrader
from ..cells import Row, cell, parse_cell
from ..config import ReasoningGymOptions
from ..final_answer import final_answers
from .problems import Problem, digest_of, make_pool, refuse_unsafe


class ReasoningGymGrader(TaskGrader[Problem]):
    name = "reasoning_gym"
    columns = "the column `reasoning_gym`, which the task of that name makes"

    def __init__(self, options: ReasoningGymOptions, timeout: float | None) -> None:
        self._partial, self._timeout, self._pool = options.partial, timeout or 15.0, make_pool()

    def read(self, row: Row) -> Problem | None:
        match parse_cell(cell(row, "reasoning_gym")):
            case None:
                return None
            case [str(name), str(config), int(seed), str(digest)]:
                refuse_unsafe(name)
                return Problem(name, config, seed, digest)
        raise RewardError(f"its `reasoning_gym` is {excerpt(row['reasoning_gym'])}, and not as the task wrote it.")

    def judge(self, problems: list[Problem], texts: list[str]) -> Sequence[Outcome]:
        answers = list(map(_one_answer, texts))
        pairs = list(zip(problems, answers, strict=True))
        distinct = [pair for pair in dict.fromkeys(pairs) if pair[1]]
        requests = [["score", problem.name, problem.config, problem.seed, answer] for problem, answer in distinct]
        replies = dict(zip(distinct, self._pool.map(requests, self._timeout), strict=True))
        return [self._outcome(pair[0], replies[pair]) if pair[1] else Score(0.0, False, "no answer") for pair in pairs]

    def _outcome(self, problem: Problem, reply: dict | None) -> Outcome:
        if reply is None:
            return Score(0.0, False, "timeout")
        if "error" in reply or digest_of(reply["result"][0]) != problem.digest:
            cause = reply.get("error", "it comes out as another question")
            return Failure(f"reasoning-gym cannot rebuild this {problem.name} problem: {cause}", bad_row=True)
        if (score := reply["result"][1]) >= 1:
            return PASS
        return Score(score if self._partial and score > 0 else 0.0, False)

    def close(self) -> None:
        self._pool.close()


def _one_answer(text: str) -> str:
    """Returns the final answer as it is written, since a task may need its exact text. Several answers are none."""
    answers = {answer.text for answer in final_answers(text)}
    return answers.pop() if len(answers) == 1 else ""
