import csv
import gzip
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from rl_dlm.data import files
from rl_dlm.data.files import read_rows
from rl_dlm.errors import UserError

ROWS = [{"prompt": "Zoë, or NA?", "answer": "007"}, {"prompt": "two\nlines", "answer": "1,000"}]
CSV = 'prompt,answer\n"Zoë, or NA?",007\n"two\nlines","1,000"\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": 'Prompt; ANSWER \nZoë, or NA?; 007\n"two\nlines"; 1,000',
    "hint.csv": 'sep=;\nprompt;answer\nZoë, or NA?;007\n"two\nlines";1,000',
    "blank-rows.csv": '\nprompt,answer,,\n,,,\n"Zoë, or NA?",007,,\n\n"two\nlines","1,000",,\n \n',
    "pandas-index.csv": ',prompt,answer\n0,"Zoë, or NA?",007\n1,"two\nlines","1,000"\n',
    "tabs.tsv": 'prompt\tanswer\nZoë, or NA?\t007\n"two\nlines"\t1,000\n',
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt"),
    "packed.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"model": "m", "generations": ROWS}, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_alike(tmp_path, name):
    data = SAVED[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert read_rows(tmp_path / name) == ROWS


def test_parquet_keeps_its_types(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([{"Answer": "007", "nums": [1, 2]}]), tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == [{"answer": "007", "nums": [1, 2]}]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_text_survives_a_table(tmp_path, delimiter):
    generator = random.Random(0)

    def text():
        return "".join(generator.choices("0a,;\t\"'\n é\u2028\\", k=generator.randrange(8)))

    rows = [{"a": text(), "b": text(), "c": str(index)} for index in range(500)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, "abc", delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert read_rows(tmp_path / "a.csv") == rows


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: 3 cells, but the header has 2"),
        ("a.csv", b"prompt,answer\na\n", "line 2: 1 cells"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .* must close"),
        ("a.csv", b"Report,\nprompt,answer\na,1\n", "line 2: .* first row must name the columns"),
        ("a.csv", b"answer,Answer\n1,2\n", "line 1: two columns are named 'answer'"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'"text"\n', "line 1: a row must be an object"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: .* nests too deeply", id="deep"),
        ("a.json", b'[{"a": 1},\n 2]', "row 2: a row must be an object"),
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 1}]}', "several lists of rows"),
        ("a.jsonl.gz", b"plain", "cannot be read"),
        ("a.parquet", b"plain", "not a readable Parquet file"),
        ("a.xlsx", b"", "Use one of .jsonl"),
    ],
)
def test_errors_name_file_row_and_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name)


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    row = {"prompt": "x" * files.MAX_ROW_CHARACTERS}
    for name, text in {"a.jsonl": json.dumps(row), "a.json": json.dumps([row]), "a.csv": "p\n" + row["prompt"]}.items():
        (tmp_path / name).write_text(text + "\n")
        with pytest.raises(UserError, match="over the limit of 4,000,000"):
            read_rows(tmp_path / name)
    monkeypatch.setattr(files, "MAX_FILE_CHARACTERS", 10_000)
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n' * 10_000))
    with pytest.raises(UserError, match="over the limit of 10,000"):
        read_rows(tmp_path / "bomb.jsonl.gz")


def test_rows_that_differ_in_keys_and_types_read_unchanged(shared):
    path = shared / "data/reward_cases.jsonl"
    with path.open(encoding="utf-8") as file:
        assert read_rows(path) == [json.loads(line) for line in file]
