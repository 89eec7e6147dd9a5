import ast
import json

import pytest

from rl_dlm.data.config import DataConfig
from rl_dlm.data.files import read_rows
from rl_dlm.data.load import load_rows


def load(task, path, **keys):
    return load_rows(DataConfig(task=task, eval=str(path), **keys), "eval")


@pytest.mark.parametrize(("name", "count"), [("train", 7473), ("test", 1319)])
def test_gsm8k_gives_plain_golds_and_boxed_solutions(shared, name, count):
    path = shared / f"data/gsm8k/{name}.jsonl"
    rows = load("gsm8k", path)
    assert len(rows) == count
    for row, original in zip(rows, read_rows(path), strict=True):
        assert int(row["answer"]) == int(original["answer"].split()[-1].replace(",", ""))
        assert row["prompt"].startswith(original["question"].strip())
        assert row["completion"].endswith(f"The answer is \\boxed{{{row['answer']}}}.")
        assert "<<" not in row["completion"] and "####" not in row["completion"]


def test_math_golds_taken_from_solutions_equal_the_published_ones(shared, tmp_path, caplog):
    published = read_rows(shared / "data/math500/test.jsonl")
    golds = [row["answer"] for row in published]
    assert [row["answer"] for row in load("math", shared / "data/math500/test.jsonl")] == golds
    bare = [{"problem": row["problem"], "solution": row["solution"]} for row in published]
    (tmp_path / "a.json").write_text(json.dumps([*bare, {"problem": "Q?", "solution": r"There are $\boxed{}$."}]))
    assert [row["answer"] for row in load("math", tmp_path / "a.json")] == golds
    assert "1 of 501 rows cannot be graded" in caplog.text


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize(
    ("name", "count"),
    [("humaneval/HumanEval.jsonl.gz", 164), ("mbpp/mbpp.jsonl", 974), ("mbpp/sanitized-mbpp.json", 427)],
)
def test_code_prompts_name_the_function_and_references_are_whole_programs(shared, name, count):
    rows = load("code", shared / "data" / name)
    assert len(rows) == count
    for row in rows:
        assert (row["entry_point"] if "entry_point" in row else row["test_list"][0]) in row["prompt"]
        assert ast.parse(row["completion"].removeprefix("```python\n").removesuffix("```")).body


def test_a_template_replaces_the_instruction_of_a_task(shared):
    row = load("countdown", shared / "data/countdown/countdown_cd3_test.jsonl", template="{target} from {nums}")[0]
    assert (row["prompt"], row["nums"], row["target"]) == ("23 from [30, 100, 93]", [30, 100, 93], 23)
