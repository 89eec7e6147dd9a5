import json

import datasets
import pytest
from pyarrow import Table, parquet

from rl_dlm.data import limits, sources
from rl_dlm.data.config import DataConfig, HubSource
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
    monkeypatch.setattr(limits, "SPLIT_ROWS", limits.SPLIT_ROWS._replace(most=1))
    with pytest.raises(UserError, match="over the limit"):
        prompts("train", train=source)


def read(name, split):
    return [row for _, row in sources.read_source(HubSource(name=str(name), split=split), "train")]


def as_hub_set(monkeypatch, folder):
    """Serves a local folder under a hub id."""
    load = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda _, *args, **keys: load(str(folder), *args, **keys))
    return "owner/set"


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_slice_gives_the_prepared_rows_and_opens_no_later_shard(tmp_path, monkeypatch, suffix):
    (folder := tmp_path / "set").mkdir()
    for shard in range(3):
        rows = [{"prompt": f"{shard}{n}", "tags": [{"n": n}], "score": n / 2 if n else None} for n in range(4)]
        if suffix == "parquet":
            parquet.write_table(Table.from_pylist(rows), folder / f"train-{shard}.parquet")
        else:
            (folder / f"train-{shard}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    name, split = as_hub_set(monkeypatch, folder), "train[2:6]+train[:1]"
    prepared = datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path / "other").to_list()
    (folder / f"train-3.{suffix}").write_text("damaged")
    assert read(name, split) == prepared[2:6] + prepared[:1]
    assert not list((tmp_path / "cache").rglob("*.arrow"))
    with pytest.raises(UserError, match="over the limit of 2,000,000"):
        read(name, "train[:3000000]")
    with pytest.raises(UserError, match=r"^Cannot load split[^\n]*$"):
        read(name, "train")


def test_a_size_in_the_card_resolves_a_percentage_and_refuses_before_any_file_is_read(tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(5)))
    card = "---\ndataset_info:\n  splits:\n  - {{name: train, num_bytes: 1, num_examples: {}}}\n---\n"
    (folder / "README.md").write_text(card.format(200))
    assert read(folder, "train[:1%]") == [{"prompt": "0"}, {"prompt": "1"}]
    (folder / "README.md").write_text(card.format(10**9))
    with pytest.raises(UserError, match="Take a slice"):
        read(folder, "train")


def test_no_guessed_type_changes_a_cell(tmp_path, monkeypatch):
    for name, text in {
        "a/train.jsonl": '{"answer": "2024-01-05"}',
        "b/train.csv": "p,answer,n\nNA,007,1\nb,2,2",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for split in ("train", "train[:2]"):
        assert read(tmp_path / "a", split) == [{"answer": "2024-01-05"}]
    name = as_hub_set(monkeypatch, tmp_path / "b")
    for split in ("train", "train[:2]"):
        assert read(name, split) == [{"p": "NA", "answer": "007", "n": 1}, {"p": "b", "answer": "2", "n": 2}]


def test_column_names_in_the_second_row_are_named_as_the_cause(tmp_path):
    (tmp_path / "a.csv").write_text("Task,Gold\nprompt,answer\na,1\n")
    with pytest.raises(UserError, match=r"line 2: .* Remove the title or the header row above it"):
        prompts("train", train=str(tmp_path / "a.csv"))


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
    monkeypatch.setattr(sources, "_read_dataset", lambda *args: requests.append(args[:3]) or [("row 1", row)])
    [prompt] = prompts(split, task=task)
    assert "Q?" in prompt
    assert requests == [request_made]
