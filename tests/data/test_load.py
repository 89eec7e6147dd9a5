import json
import subprocess
import sys

import pytest

from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.errors import UserError

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}


@pytest.fixture
def save(tmp_path):
    def save(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return save


def load(split="train", **keys):
    return load_rows(DataConfig(**keys), split)


def test_columns_are_mapped_and_the_others_kept(save):
    rows = load(train=save({"Q": "a", "Gold": "007", "level": 2}), columns={"prompt": "Q", "answer": "gold"})
    assert rows == [{"prompt": "a", "answer": "007", "level": 2, "q": "a", "gold": "007"}]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{prompt} Use \boxed{}.", r"{answer}? Use \boxed{}."),
        (r"{Level}: \boxed{answer} \frac{a}{answer}", r"2: \boxed{answer} \frac{a}{answer}"),
        ('{prompt} {"x": 1} {x} {0} { {prompt.__class__}', '{answer}? {"x": 1} {x} {0} { {prompt.__class__}'),
        (r"\text{{level}}", r"\text{2}"),
    ],
)
def test_a_template_fills_columns_and_leaves_other_braces(save, template, prompt):
    [row] = load(train=save({"prompt": "{answer}?", "answer": "7", "level": 2}), template=template)
    assert row["prompt"] == prompt


def test_chats_take_a_template_and_a_system_message_and_give_their_reply(save):
    path = save(
        {"messages": [USER, REPLY]},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": json.dumps([USER, REPLY])},
        {"prompt": repr([USER | {"role": "User"}]), "completion": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi!"}]
    rows = load(train=path, template="{prompt}!", system="Be brief.", prefill=False)
    assert [(row["prompt"], row["completion"]) for row in rows] == [(chat, "Hello")] * 5


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"question": "a"}, {}, r"line 1: no column 'prompt'.*'question'.*data.columns"),
        ({"prompt": " ", "answer": 1}, {}, "line 1: the column 'prompt' is empty"),
        ({"prompt": float("nan"), "answer": 1}, {}, "line 1: the column 'prompt' is empty"),
        ({"prompt": "a"}, {"columns": {"answer": "gold"}}, "no column 'gold'"),
        ({"prompt": [{"from": "human"}]}, {}, "line 1: a chat is a list"),
        ({"prompt": [REPLY]}, {}, "line 1: the chat has no message"),
        ({"prompt": [{"role": "system", "content": "a"}, USER]}, {"system": "b"}, "its own system message"),
        ({"question": "a"}, {"template": "{questoin}"}, "Did you mean {question}"),
        ({"prompt": "a"}, {"template": r"Use \boxed{}."}, "names no column"),
        ({"prompt": "a"}, {"holdout": 1}, "leaves nothing"),
        ({"question": "a"}, {"task": "gsm8k"}, "line 1: no column 'answer'"),
        ({"text": "a"}, {"task": "code"}, "line 1: no column 'tests'"),
        ({"nums": [1, 2.5], "target": 3}, {"task": "countdown"}, "line 1: 'nums' takes whole numbers"),
        ({"puzzle": 310200404001043}, {"task": "sudoku"}, "line 1: .*leading zeros"),
        ({"puzzle": "1100000000000000"}, {"task": "sudoku"}, "line 1: .*a digit twice"),
        ({"puzzle": "1" + "0" * 15, "solution": "3142243142131324"}, {"task": "sudoku"}, "does not complete"),
        ({}, {}, "has no rows"),
    ],
)
def test_bad_rows_are_named(save, row, keys, message):
    with pytest.raises(UserError, match=message):
        load(train=save(row), **keys)


def test_one_split_loads_without_the_other(save):
    path = save({"prompt": "a"})
    assert load("train", train=path, eval="absent.csv") == load("eval", train="absent.csv", eval=path) != []
    assert load("eval", train=path) == load("eval", train=path, eval="absent.csv", max_eval_rows=0) == []
    with pytest.raises(UserError, match="nothing to train on"):
        load("train", eval=path)


def test_subsets_are_seeded_and_nested(save):
    path = save(*({"prompt": str(index)} for index in range(100)))

    def subset(size, seed):
        return {row["prompt"] for row in load(train=path, max_train_rows=size, seed=seed)}

    assert subset(10, 0) == subset(10, 0) != subset(10, 1)
    assert subset(10, 0) < subset(20, 0)
    assert len(subset(10, 0)) == len(load("eval", eval=path, max_eval_rows=10)) == 10
    assert len(subset(500, 0)) == 100


def test_held_out_prompts_and_their_copies_leave_the_training_rows(save):
    keys = {"train": save(*({"prompt": str(index % 50)} for index in range(100))), "holdout": 10}
    train, held = ([row["prompt"] for row in load(split, **keys)] for split in ("train", "eval"))
    assert (len(train), len(set(held))) == (80, 10)
    assert not set(train) & set(held)
    keys["eval"] = save({"prompt": "test"}, name="test.jsonl")
    assert load("eval", **keys) == [{"prompt": "test"}]
    assert [row["prompt"] for row in load("eval", eval_split="validation", **keys)] == held


def test_a_mix_joins_its_sources_and_labels_their_rows(save):
    mix = [{"task": "sudoku", "options": {"train_rows": 2, "test_rows": 1}}, {"train": save({"prompt": "a"})}]
    assert [row["task"] for row in load("train", mix=mix)] == ["sudoku", "sudoku", "rows.jsonl"]
    assert [row["task"] for row in load("eval", mix=mix)] == ["sudoku"]


def test_files_and_generated_tasks_import_nothing_heavy(tmp_path):
    script = """
import sys, pyarrow, pyarrow.parquet
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"]}), "a.parquet")
print(len(load_rows(DataConfig(mix=[{"task": "sudoku"}, {"eval": "a.parquet"}]), "eval")))
print({"torch", "transformers", "datasets"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["501", "set()"]
