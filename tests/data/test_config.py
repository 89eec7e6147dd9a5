import pytest
from pydantic import ValidationError

from rl_dlm.data.config import DataConfig


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keys",
    [
        {"task": "gsm8k"},
        {"eval": "test.jsonl", "columns": {"prompt": "Question"}, "chat": False},
        {"train": {"name": "a/b", "config": "c", "split": "train[:5]"}, "holdout": 2, "seed": 1},
        {"mix": [{"task": "sudoku", "options": {"blanks": (4, 8)}}, {"train": "a.csv"}], "overlong": "refuse"},
    ],
)
def test_a_dump_validates_to_an_equal_config(keys):
    config = DataConfig(**keys)
    assert DataConfig(**config.model_dump()) == DataConfig(**config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "name a `task`"),
        ({"train": ["a.csv", "b.csv"]}, "`mix` takes several"),
        ({"train": {"name": "a/b", "splitt": "x"}}, "train.splitt"),
        ({"task": "gsm8k", "options": {"seed": 1}}, "only the generated tasks"),
        ({"task": "sudoku", "options": {"blank": 3}}, "Did you mean 'blanks'"),
        ({"task": "sudoku", "options": {"size": 6}}, "options of sudoku: size"),
        ({"task": "sudoku", "options": {"blanks": 13}}, "from 1 to 12"),
        ({"task": "sudoku", "options": {"blanks": [8, 4]}}, "from 1 to 12"),
        ({"task": "sudoku", "train": "a.csv", "options": {"train_rows": 5}}, "options.train_rows"),
        ({"task": "sudoku", "eval": "a.csv", "options": {"test_rows": 5}}, "options.test_rows"),
        ({"task": "sudoku", "train": "a.csv", "eval": "b.csv", "options": {"size": 9}}, "options.size"),
        ({"task": "sudoku", "columns": {"puzzle": "p"}}, "`columns` needs"),
        ({"task": "sudoku", "holdout": 5}, "generates its validation rows"),
        ({"task": "sudoku", "seed": 1}, "options.seed"),
        ({"task": "gsm8k", "eval_split": "validation"}, "needs `holdout`"),
        ({"eval": "a.csv", "max_train_rows": 5}, "need `train`"),
        ({"train": "a.csv", "max_eval_rows": 5}, "need rows to evaluate on"),
        ({"task": "gsm8k", "system": "Be brief.", "chat": False}, "chat: false"),
        ({"mix": [{"task": "gsm8k"}], "template": "{prompt}"}, "`template` does nothing beside `mix`"),
        ({"mix": [{"task": "gsm8k", "chat": True}]}, "mix.0.chat"),
    ],
)
def test_keys_that_are_wrong_or_would_do_nothing_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**keys)
