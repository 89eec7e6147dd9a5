"""The `math` reward: 1 if the final answer equals the gold. Only what is not a plain number goes to sympy."""

import sys
from collections.abc import Mapping
from pathlib import Path

from rl_dlm.errors import RewardError, excerpt

from ..answers import final_answer
from ..base import FAIL, PASS, Failure, Outcome, Score, TaskGrader
from ..cells import Row, cell
from ..workers import Pool, Worker, cores
from .expressions import (
    choice_and_value,
    compare_as_text,
    expression,
    gold_expression,
    plain_number,
    without_letter_unit,
)

_OUTCOMES = {"equal": PASS, "different": FAIL, "timeout": Score(0.0, False, "timeout"), "bad_gold": None}
_MAX_WORKERS = 4
_KILL_AFTER = 4  # times the limit on CPU time, which the worker enforces


class MathGrader(TaskGrader[object]):
    name = "math"
    columns = "the column `answer`"

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or 5.0
        # -P keeps the script's folder off the worker's import path, so that no file there shadows a library.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self._pool = Pool(lambda: Worker(command), min(cores(), _MAX_WORKERS))

    def read(self, row: Row) -> object | None:
        if isinstance(gold := cell(row, "answer"), Mapping):
            raise RewardError(
                f"its `answer` is {excerpt(gold)}, and no value. Name the gold inside it with a dotted path, "
                "as in data.columns={answer: reward_model.ground_truth}."
            )
        return gold

    def judge(self, problems: list[object], texts: list[str]) -> list[Outcome]:
        answers = [expression(answer) if (answer := final_answer(text)) else "" for text in texts]
        pairs = list(map(_comparable, map(gold_expression, problems), answers))
        outcomes: dict[tuple[str, str], Outcome] = {pair: _compare_without_sympy(*pair) for pair in pairs}
        symbolic = [pair for pair, outcome in outcomes.items() if outcome is None]
        requests = [[*pair, self._timeout] for pair in symbolic]
        replies = self._pool.map(requests, _KILL_AFTER * self._timeout + 5)
        for pair, reply in zip(symbolic, replies, strict=True):
            outcomes[pair] = _OUTCOMES[reply["verdict"] if reply else "timeout"]
        return [
            outcomes[pair] or Failure(f"the gold answer {excerpt(gold)} cannot be parsed.", bad_row=True)
            for pair, gold in zip(pairs, problems, strict=True)
        ]

    def close(self) -> None:
        self._pool.close()


def _comparable(gold: str, answer: str) -> tuple[str, str]:
    """Reduces multiple-choice answers to what both give: the value, the letter, or both."""
    (gold_letter, gold_value), (letter, value) = choice_and_value(gold), choice_and_value(answer)
    if gold_letter and letter and (gold_letter != letter or not (gold_value and value)):
        return str(ord(gold_letter)), str(ord(letter))  # as symbols, E would be Euler's number
    return gold_value or gold, value or answer


def _compare_without_sympy(gold: str, answer: str) -> Score | None:
    """Compares plain numbers, words and times. Returns None where sympy is needed."""
    if (expected := plain_number(gold)) is None:
        return {True: PASS, False: FAIL, None: None}[compare_as_text(gold, answer)]
    if not answer:
        return Score(0.0, False, "no answer")
    if (given := plain_number(without_letter_unit(answer))) is None:
        return FAIL if compare_as_text(gold, answer) is False else None
    if given == expected:
        return PASS
    return FAIL if expected.denominator == 1 or abs(given - expected) > 1e-5 else None
