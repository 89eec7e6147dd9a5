"""The `code` reward: 1 if the program passes all of its row's tests, in a sandbox."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rl_dlm.errors import RewardError

from ..base import PASS, Failure, Outcome, Score, TaskGrader
from ..cells import Row
from ..config import CodeOptions
from ..workers import Pool, cores
from .extraction import assemble, find_program
from .sandbox.launch import kill_seconds, start_worker
from .tests import Tests, read_tests


class CodeGrader(TaskGrader[Tests]):
    name = "code"
    columns = "`tests`, HumanEval's `test` and `entry_point`, MBPP's `test_list`, or `inputs` and `outputs`"

    def __init__(self, options: CodeOptions, timeout: float | None) -> None:
        self._timeout = timeout or 15.0
        self._pool = Pool(partial(start_worker, options, self._timeout), options.workers or cores())

    def read(self, row: Row) -> Tests | None:
        return read_tests(row)

    def check(self, rows: Sequence[Row], each_row: bool) -> list[bool]:
        applies = super().check(rows, each_row)
        (outcome,) = self.judge([Tests(tests="assert one == 1", names=("one",))], ["one = 1"])
        if outcome != PASS:
            raise RewardError(f"The code reward fails a one-line program ({outcome}). Raise its timeout or limits.")
        return applies

    def judge(self, problems: list[Tests], texts: list[str]) -> list[Outcome]:
        pairs = [
            (tests, find_program(text, tests.names, not tests.calls, bool(tests.cases)))
            for tests, text in zip(problems, texts, strict=True)
        ]
        distinct = list(dict.fromkeys(pairs))
        replies = self._pool.map([_job(*pair) for pair in distinct], kill_seconds(self._timeout))
        outcomes = dict(zip(distinct, map(_outcome, replies), strict=True))
        return [outcomes[pair] for pair in pairs]

    def close(self) -> None:
        self._pool.close()


def _job(tests: Tests, program: tuple[str, str]) -> dict[str, Any]:
    return tests._asdict() | {"sources": [tests.imports, *assemble(*program, tests.stub, tests.entry_point)]}


def _outcome(reply: dict[str, Any] | None) -> Outcome:
    if reply is None:
        return Score(0.0, False, "the program ended its sandbox")
    if reply["verdict"] == "bad_tests":
        return Failure(reply["detail"], bad_row=True)
    return PASS if reply["verdict"] == "passed" else Score(0.0, False, reply["detail"])
