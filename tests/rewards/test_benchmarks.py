"""The graders on public benchmarks, and on the hard cases."""

import ast
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_dlm.data.files import read_rows
from rl_dlm.rewards.grader import Grader


@pytest.mark.parametrize("task", ["math", "countdown", "sudoku", "code"])
def test_every_hard_case_gets_its_verdict_off_the_main_thread(shared, task):
    files = ["data/reward_cases.jsonl", "faults/reward_cases.jsonl", "faults/grader_cases.jsonl"]
    cases = [row for file in files for row in read_rows(shared / file)]
    rows = [row for row in cases if row["task"] == task]
    reward = {"name": task, "timeout": 1 + (task == "code")} if task in ("math", "code") else task
    with Grader([reward]) as grader, ThreadPoolExecutor(1) as thread:
        grader.check(rows)
        grades = thread.submit(grader.grade, rows, [row["completion"] for row in rows]).result()
    assert rows
    assert [row["kind"] for row, ours in zip(rows, grades.correct, strict=True) if ours != row["correct"]] == []


def test_gsm8k_labels(shared, math_grader):
    problems = read_rows(shared / "data/gsm8k/example_model_solutions.jsonl")
    rows = [each | {"answer": row["ground_truth"]} for row in problems for each in row.values() if type(each) is dict]
    assert len(rows) == 5276
    assert math_grader.grade(rows, [row["solution"] for row in rows]).correct == [row["is_correct"] for row in rows]


def test_math500_solutions_match_their_gold(shared, math_grader):
    rows = read_rows(shared / "data/math500/test.jsonl")
    assert math_grader.grade(rows, [row["solution"] for row in rows]).correct == [True] * 500


def with_bodies(source, body):
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            node.body = ast.parse(body).body
    return ast.unparse(tree)


@pytest.mark.parametrize(("file", "count"), [("humaneval/HumanEval.jsonl.gz", 164), ("mbpp/sanitized-mbpp.json", 427)])
@pytest.mark.processes
def test_references_pass_and_emptied_or_always_equal_bodies_fail(shared, file, count):
    rows = read_rows(shared / "data" / file)
    references = [row.get("code") or row["canonical_solution"] for row in rows]
    programs = [row.get("code") or row["prompt"] + row["canonical_solution"] for row in rows]
    always_equal = "return type('Same', (), {'__eq__': lambda self, other: True})()"
    wrong = [with_bodies(each, body) for body in ("pass", always_equal) for each in programs]
    with Grader([{"name": "code", "timeout": 60}]) as grader:
        # One batch, so that the rest is graded while MBPP's slowest reference runs.
        assert grader.grade(rows * 3, references + wrong).correct == [True] * count + [False] * (2 * count)
