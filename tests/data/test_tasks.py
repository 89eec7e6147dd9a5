import pytest

from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.rewards.grader import Grader


@pytest.mark.parametrize(
    ("reward", "keys"),
    [
        ("countdown", {"task": "countdown"}),
        ("sudoku", {"task": "sudoku"}),
        ("sudoku", {"task": "sudoku", "options": {"bare": True}}),
        ("sudoku", {"task": "sudoku", "options": {"size": 9, "test_rows": 10}}),
    ],
)
def test_a_grader_passes_each_reference_on_its_own_row_only(reward, keys):
    rows = load_rows(DataConfig(**keys, max_eval_rows=10), "eval")
    references = [row["completion"] for row in rows]
    with Grader([reward]) as grader:
        assert all(grader.grade(rows, references).correct)
        assert not any(grader.grade(rows, references[::-1]).correct)
