import json
import subprocess
import sys

import pytest

from rl_dlm.cli.score import score
from rl_dlm.errors import RewardError, UserError

COMMAND = """
import atexit, sys, typer
from rl_dlm.cli.score import score
atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))
typer.run(score)
"""


def test_score_prints_a_line_for_each_row_without_torch(tmp_path):
    rows = [("007", r"\boxed{7}"), ("1,000", r"\boxed{1}"), ("???", r"\boxed{1}"), (None, "A: 1"), (0, None)]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(json.dumps({"Answer": gold, "completion": text}) for gold, text in rows))
    arguments = [sys.executable, "-c", COMMAND, file, "--reward", "math", "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["reward"] for line in lines] == [1, 0, None, None, 0]
    assert [line["correct"] for line in lines] == [True, False, None, None, False]
    assert "row 3 is not scored: math: the gold answer '???' cannot be read" in result.stderr
    assert result.stderr.endswith("False\n")


def test_options_and_columns(tmp_path, capsys):
    file = tmp_path / "rows.csv"
    file.write_text("Grid;Output\n0204301001404020;1234341221434321\n0204301001404020;1234341221404020\n")
    score(file, "sudoku", option=["partial=true"], column=["puzzle=Grid", "completion=Output"])
    assert capsys.readouterr().out == "Scored 2 of 2 rows.\nMean reward: 0.8125\nCorrect: 1 of 2 (50.0%)\n"
    with pytest.raises(RewardError, match="row 1 has no `completion`"):
        score(file, "sudoku")
    with pytest.raises(RewardError, match="needs the column `puzzle`"):
        score(file, "sudoku", column=["completion=Output"])


def test_decimal_commas_are_refused_until_the_flag_settles_them(tmp_path, capsys):
    (file := tmp_path / "rows.csv").write_text("completion;answer\n\\boxed{1, 2};1,2\n\\boxed{1.2};1,2\n")
    with pytest.raises(UserError, match="--decimal-comma"):
        score(file, "math")
    for decimal_comma, verdicts in ((True, [False, True]), (False, [True, False])):
        score(file, "math", decimal_comma=decimal_comma, as_json=True)
        assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == verdicts


def test_what_a_function_prints_stays_out_of_the_json(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def size(completions): return [print(c) or len(c) for c in completions]")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"completion": [{"role": "assistant", "content": "abc"}]}))
    score(tmp_path / "rows.jsonl", f"{tmp_path}/mine.py:size", as_json=True)
    assert json.loads(capsys.readouterr().out) == {"reward": 3, "correct": None}
