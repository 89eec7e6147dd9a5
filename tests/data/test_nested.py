"""Nested columns, chats in their several layouts, and how prompts reach the tokenizer."""

import json

import pytest
from pyarrow import Table, parquet

from layouts import write_checkpoint
from rl_dlm import load_model
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.errors import RewardError, UserError
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout import prompts

CHAT = [{"role": "user", "content": "2+5?"}]
VERL = {"prompt": CHAT, "reward_model": {"ground_truth": "7"}, "extra_info": {"Hints": ["Add.", "Check."], "n": [2, 5]}}


def read(tmp_path, row, **keys):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    return load_rows(DataConfig(train=str(tmp_path / "rows.jsonl"), **keys), "train")[0]


@pytest.mark.parametrize("keys", [{}, {"columns": {"answer": "reward_model.ground_truth"}}, {"task": "gsm8k"}])
def test_verls_layout_needs_no_mapping(tmp_path, keys):
    parquet.write_table(Table.from_pylist([VERL]), tmp_path / "verl.parquet")
    (row,) = load_rows(DataConfig(train=str(tmp_path / "verl.parquet"), **keys), "train")
    assert row["prompt"][0]["content"].startswith("2+5?")
    assert Grader(["math"]).grade([row] * 2, [r"\boxed{7}", r"\boxed{8}"]).correct == [True, False]


def test_a_few_empty_golds_in_verls_layout_are_counted(tmp_path, caplog):
    Grader(["math"]).check([read(tmp_path, VERL), read(tmp_path, VERL | {"reward_model": {"ground_truth": None}})])
    assert "1 rows have no gold" in caplog.text


def test_a_gold_that_is_a_record_is_refused(tmp_path):
    with pytest.raises(RewardError, match=r"row 1: .*reward_model\.ground_truth"):
        Grader(["math"]).check([read(tmp_path, VERL, columns={"answer": "reward_model"})])


def test_paths_reach_into_cells_and_no_record_becomes_its_repr(tmp_path):
    row = read(
        tmp_path, VERL, template="{prompt} {extra_info.n}\n{extra_info.hints}", columns={"hint": "extra_info.hints.1"}
    )
    assert (row["prompt"][0]["content"], row["hint"]) == ("2+5? [2, 5]\nAdd.\nCheck.", "Check.")
    for keys, message in [
        ({"template": "{prompt} {extra_info}"}, "and no text"),
        ({"template": "{prompt} {extra_info.hnts}"}, "no such part"),
        ({"columns": {"answer": "reward_model.gold"}}, "no column 'reward_model.gold'.*reward_model.ground_truth"),
    ]:
        with pytest.raises(UserError, match=message):
            read(tmp_path, VERL, **keys)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "2+5?"}, {"from": "gpt", "value": "7"}]},
        {"conversations": json.dumps([{"from": "human", "value": "2+5?"}]), "completion": "7"},
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "2+"}, {"type": "text", "text": "5?"}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": "7"}]}],
        },
    ],
)
def test_chats_in_other_layouts_become_plain_messages(tmp_path, row):
    found = read(tmp_path, row, template="Q: {prompt}")
    assert (found["prompt"], found["completion"]) == ([{"role": "user", "content": "Q: 2+5?"}], "7")


def test_an_image_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: .*only text"):
        read(tmp_path, {"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]})


def test_a_folder_of_csv_files_reads_as_its_files_do(tmp_path, offline):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.csv").write_text("prompt,answer\na,007\nb,1.50\nc,3\n")
    (folder / "test.csv").write_text("prompt,answer\nd,010\n")
    config = DataConfig(train={"name": str(folder), "split": "train[:2]"}, eval=str(folder))
    assert [row["answer"] for split in ("train", "eval") for row in load_rows(config, split)] == ["007", "1.50", "010"]


def test_a_users_task_column_keeps_no_row_from_match_and_is_named_if_it_does_from_another():
    rows = [{"answer": "7", "task": "math", "nums": [3, 4], "target": 7}]
    assert Grader(["match"]).grade(rows, ["7"]).correct == [True]
    assert Grader(["math", "match"]).grade(rows, [r"\boxed{7}"]).by_function == {"math": [1], "match": [None]}
    with pytest.raises(RewardError, match="`task` column gives them to the math reward"):
        Grader(["countdown"]).check(rows)


@pytest.fixture(scope="module", params=["llada", "sdar"])
def tokenizer(request, tmp_path_factory):
    return load_model(write_checkpoint(request.param, tmp_path_factory.mktemp("model"))).tokenizer


def test_batches_give_the_tokenizers_own_ids_in_order(tokenizer, monkeypatch):
    monkeypatch.setattr(prompts, "BATCH", 2)
    given, expected = [], []
    for number in range(5):
        chat = [{"role": "user", "content": "ab" * number}]
        given += [chat, f"x{number}", [number]]
        rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        expected += [rendered, tokenizer.encode(f"x{number}"), [number]]
    assert prompts.encode_prompts(tokenizer, given) == expected
