"""The `math` reward: 1 if the final answer equals the gold. Only what `compare_plain` cannot settle goes to sympy."""

import re
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from rl_dlm.errors import RewardError, excerpt

from ..answers import Answer, without_special_tokens
from ..base import FAIL, PASS, Outcome, Score, TaskGrader
from ..cells import Row, cell
from ..final_answer import final_answers, states_a_value
from ..workers import Pool, Worker, cores
from .golds import Gold, read_gold
from .plain import compare_plain
from .reading import Reading, read
from .units import canonical_unit

_WORD_AFTER_BOX = re.compile(r"(?:\$|\\\))? (?!in\b)([a-z]{2,})\.?(?:\n|$)")
_MAX_WORKERS = 4
_KILL_AFTER = 4  # times the limit on CPU time, which the worker enforces


class MathGrader(TaskGrader[Gold]):
    name = "math"
    columns = "the column `answer`"

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or 5.0
        # -P keeps the working folder off the worker's import path, so that no file there shadows a library.
        command = [sys.executable, "-P", "-m", f"{__package__}.symbolic.worker"]
        self._pool = Pool(lambda: Worker(command), min(cores(), _MAX_WORKERS))

    def read(self, row: Row) -> Gold | None:
        if isinstance(gold := cell(row, "answer"), Mapping):
            raise RewardError(
                f"its `answer` is {excerpt(gold)}, and no value. Name the gold inside it with a dotted path, "
                "as in data.columns={answer: reward_model.ground_truth}."
            )
        return None if gold is None else read_gold(gold)

    def judge(self, problems: list[Gold], texts: list[str]) -> list[Outcome]:
        ways = [_ways_to_be_right(gold, text) for gold, text in zip(problems, texts, strict=True)]
        scores = self._compare(list(dict.fromkeys(pair for each in ways for pairs in each for pair in pairs)))
        return [_outcome([[scores[pair] for pair in pairs] for pairs in each]) for each in ways]

    def _compare(self, pairs: list[tuple[Reading, Reading]]) -> dict[tuple[Reading, Reading], Score]:
        verdicts = {pair: compare_plain(*pair) for pair in pairs}
        symbolic = [pair for pair in pairs if verdicts[pair] is None]
        requests = [[gold.value, answer.value, self._timeout] for gold, answer in symbolic]
        replies = self._pool.map(requests, _KILL_AFTER * self._timeout + 5)
        scores = {pair: PASS if verdict else FAIL for pair, verdict in verdicts.items()}
        return scores | dict(zip(symbolic, map(_score, replies), strict=True))

    def close(self) -> None:
        self._pool.close()


def _ways_to_be_right(gold: Gold, text: str) -> list[list[tuple[Reading, Reading]]]:
    """Lists the sets of comparisons of which one must hold in full.

    Several final answers are right if each of them equals the gold, or if the gold is the list of them.
    """
    text = without_special_tokens(text)
    found = final_answers(text, partial(_states_the_same_kind, gold[0]))
    answers = {answer.text: _reading(answer, text) for answer in found}
    # A choice's letter beside its value is one answer, so only the kind that the gold has is compared.
    of_kind = [each for each in answers.values() if (each.value if gold[0].value else each.letter)]
    readings = [of_kind or list(answers.values())] if answers else []
    if len(answers) > 1:
        readings.append([read("; ".join(answers))])
    return [[(accepted, answer) for answer in each] for accepted in gold for each in readings]


def _reading(answer: Answer, text: str) -> Reading:
    """Reads an answer, whose unit may stand just after its box."""
    reading = read(answer.text, answer.is_stated)
    word = _WORD_AFTER_BOX.match(text, answer.end)
    return reading._replace(unit=canonical_unit(word[1])) if word and not reading.unit else reading


def _states_the_same_kind(gold: Reading, statement: str, earlier: str) -> bool:
    """Whether a statement replaces the earlier answer. An option's letter and its value leave each other standing."""
    if not states_a_value(statement, earlier):
        return False
    later, first = read(statement, True), read(earlier)
    if gold.letter:
        return bool(later.letter or not first.letter or not re.search(r"\d", statement))
    return bool(later.value or not later.letter or first.letter)


def _score(reply: dict[str, Any] | None) -> Score:
    if reply is None:
        return Score(0.0, False, "timeout")
    return PASS if reply["equal"] else Score(0.0, False, reply.get("error"))


def _outcome(ways: list[list[Score]]) -> Score:
    if not ways:
        return Score(0.0, False, "no answer")
    if any(all(score.correct for score in scores) for scores in ways):
        return PASS
    return Score(0.0, False, "several answers") if len(ways[0]) > 1 else ways[0][0]
