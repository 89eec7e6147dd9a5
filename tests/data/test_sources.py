import datasets
import pytest

from rl_dlm.data import sources
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.errors import UserError


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def prompts(split, **keys):
    return [row["prompt"] for row in load_rows(DataConfig(**keys), split)]


def test_a_data_set_folder_loads_by_config_and_split(tmp_path, monkeypatch):
    folder = tmp_path / "set"
    (folder / "hard").mkdir(parents=True)
    (folder / "hard/train.jsonl").write_text('{"Prompt": "a"}\n{"Prompt": "b"}\n')
    (folder / "hard/test.jsonl").write_text('{"Prompt": "c"}\n')
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: hard\n  data_dir: hard\n---\n")
    source = {"name": str(folder), "config": "hard"}
    assert prompts("train", train=source) == ["a", "b"]
    assert prompts("eval", eval=source) == ["c"]
    assert prompts("eval", eval=source | {"split": "train[1:]"}) == ["b"]
    with pytest.raises(UserError, match="Cannot load split 'dev'"):
        prompts("eval", eval=source | {"split": "dev"})
    with pytest.raises(UserError, match="single file"):
        prompts("eval", eval={"name": str(folder / "hard/test.jsonl"), "split": "dev"})
    monkeypatch.setattr(sources, "MAX_HUB_ROWS", 1)
    with pytest.raises(UserError, match="over the limit"):
        prompts("train", train=source)


def test_a_folder_from_save_to_disk_loads(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"prompt": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert prompts("eval", eval=str(tmp_path / "set")) == prompts("train", train=str(tmp_path / "set/test")) == ["test"]
    with pytest.raises(UserError, match="'train', 'test'"):
        prompts("eval", eval={"name": str(tmp_path / "set"), "split": "dev"})


@pytest.mark.parametrize(
    ("task", "split", "request_made", "row"),
    [
        ("gsm8k", "train", ("openai/gsm8k", "main", "train"), {"question": "Q?", "answer": "#### 1"}),
        ("gsm8k", "eval", ("openai/gsm8k", "main", "test"), {"question": "Q?", "answer": "#### 1"}),
        ("math", "train", ("ankner/math-500", None, "train"), {"problem": "Q?", "solution": r"$\boxed 1$"}),
        ("math", "eval", ("HuggingFaceH4/MATH-500", None, "test"), {"problem": "Q?", "answer": "1"}),
        ("code", "train", ("google-research-datasets/mbpp", "full", "train"), {"text": "Q?", "test_list": ["t"]}),
        ("code", "eval", ("openai/openai_humaneval", None, "test"), {"prompt": "Q?", "entry_point": "f", "test": "t"}),
    ],
)
def test_a_task_asks_the_hub_for_one_split(monkeypatch, task, split, request_made, row):
    requests = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, split: requests.append((*args, split)) or [row])
    [prompt] = prompts(split, task=task)
    assert "Q?" in prompt
    assert requests == [request_made]
