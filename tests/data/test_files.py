import csv
import gzip
import json
import random
from datetime import datetime

import openpyxl
import pandas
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
    "tagged.json": json.dumps({"tags": ["a", "b"], "data": ROWS}),
    "packed.jsonl.zst": JSONL,
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    **{f"{orient}.json": pandas.DataFrame(ROWS).to_json(orient=orient) for orient in ("index", "split")},
    "pandas.json": pandas.DataFrame(ROWS).to_json(),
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
    data = pyarrow.compress(data, "zstd", asbytes=True) if name.endswith(".zst") else data
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert [row for _, row in files.read_located(tmp_path / name, decimal_comma=False)] == ROWS


@pytest.mark.parametrize("writer", ["new_file", "new_stream"])
def test_arrow_shards_are_read_in_order_by_a_pattern(tmp_path, writer):
    (folder := tmp_path / "run [1]").mkdir()
    for number, row in enumerate(ROWS):
        table = pyarrow.Table.from_pylist([row])
        with getattr(pyarrow.ipc, writer)(str(folder / f"part-{number}.arrow"), table.schema) as file:
            file.write(table)
    assert read_rows(folder / "part-*.arrow") == ROWS
    with pytest.raises(UserError, match="no file matches"):
        read_rows(folder / "*.csv")


def test_a_spreadsheet_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        [],
        ["Prompt", "Answer"],
        ["a", 7],
        ["b", 0.1 + 0.2],
        ["c", datetime(2024, 1, 5)],
        ["d", "007"],
    ):
        book.active.append(row)
    book.create_sheet("empty")
    book.save(tmp_path / "a.xlsx")
    assert [row["answer"] for row in read_rows(tmp_path / "a.xlsx")] == ["7", "0.3", "2024-01-05", "007"]
    book["empty"].append(["notes"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        read_rows(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "text", "decimal_comma", "cells"),
    [
        ("a.csv", "a;prompt\nx;0,5\nx;1.250,5\nx;3\nx;1,250\nx;2.000", True, ["0.5", "1250.5", "3", "1.250", "2000"]),
        ("a.csv", "a;prompt\nx;1,2\nx;x+1", False, ["1,2", "x+1"]),
        ("a.csv", 'a,prompt\nx,"1,250"', None, ["1,250"]),
        ("a.csv", "prompt\nfoo; bar\nanswer; question", None, ["foo; bar", "answer; question"]),
        ("a.csv", "a,b,Prompt\n1,2,x\nquestion,answer,y", None, ["x", "y"]),
        ("a.txt", "One, two\r\n\r\n007\r\n", None, ["One, two", "007"]),
        ("a.csv", "a;prompt\n0,5;100 200 300", True, ["100 200 300"]),
        ("a.json", '{"columns": ["prompt"], "data": [{"prompt": "x"}]}', None, ["x"]),
        ("a.json", '{"prompt": ["a", "b"], "reward_model": [{"k": 1}, {"k": 2}]}', None, ["a", "b"]),
        ("a.json", '{"prompt": [{"role": "user"}], "answer": "1"}', None, [[{"role": "user"}]]),
    ],
)
def test_what_could_be_misread_is_read_right(tmp_path, name, text, decimal_comma, cells):
    (tmp_path / name).write_bytes(text.encode())
    assert [row["prompt"] for _, row in files.read_located(tmp_path / name, decimal_comma)] == cells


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
        ("a.csv", b"prompt\nHello, world\n", "line 2: .* first row must name the columns"),
        ("a.csv", b"answer,Answer\n1,2\n", "line 1: two columns are named 'answer'"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "line 3: not valid JSON"),
        ("a.jsonl", b'"text"\n', "line 1: a row must be an object"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: .* nests too deeply", id="deep"),
        ("a.json", b'[{"a": 1},\n 2]', "row 2: a row must be an object"),
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 1}]}', "unclear what its rows are"),
        ("a.json", b'{"prompt": ["a", "b"], "answer": [1]}', "unclear what its rows are"),
        ("a.json", b'{"prompt": "add", "tests": [{"input": "1"}]}', "unclear what its rows are"),
        ("a.csv", b"prompt;answer\nsum;1.250\n", "line 2: 1.250 in the column"),
        ("a.csv", b"Week 3,\nprompt,answer\na,1\n", "line 2: .* no title above it"),
        ("a.csv", b"prompt;answer\nroots;1,2\n", "line 2: 1,2 in the column .* data.decimal_comma"),
        ("a.tsv", b'prompt\ta\n"Hi" she said\t1\n', "line 2: .* must close"),
        ("a.jsonl.gz", b"plain", "cannot be read"),
        ("a.parquet", b"plain", "not a readable Parquet file"),
        ("a.xls", b"", "Use one of .jsonl"),
        ("a.xlsx", b"plain", "not a readable Excel file"),
        ("a.arrow", b"plain", "not a readable Arrow file"),
        ("a.jsonl.zst", b"plain", "cannot be read"),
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


def test_a_decimal_comma_in_a_sheet_leaves_its_stored_numbers_alone(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("prompt", "1,5", 3.142):
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    assert [row["prompt"] for _, row in files.read_located(tmp_path / "a.xlsx", True)] == ["1.5", "3.142"]


def test_a_row_of_totals_is_kept_and_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,a\nx,1\nTotal,1")
    assert len(read_rows(tmp_path / "a.csv")) == 2 and "line 3 looks like a row of totals" in caplog.text
