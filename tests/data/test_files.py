import gzip
import json
import random
import zipfile
from datetime import datetime

import openpyxl
import pandas
import pyarrow
import pytest
from pyarrow import feather, parquet

from rl_dlm.data import files, limits
from rl_dlm.data.files import read_rows
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import parse_cell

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
        ["e", "x_x000D_\ny"],
    ):
        book.active.append(row)
    book.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    book.create_sheet("empty")
    book.save(tmp_path / "a.xlsx")
    assert [row["answer"] for row in read_rows(tmp_path / "a.xlsx")] == ["7", "0.3", "2024-01-05", "007", "x\ny"]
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
        ("a.csv", "prompt,letters\nhello,5\nworld,5\ntotal,5", None, ["hello", "world", "total"]),
        ("a.csv", "prompt,synonym\nbig,large\nanswer,solution\ntotal,sum", None, ["big", "answer", "total"]),
        ("a.csv", "prompt,answer,note\na,1,x\nb,2,y\nc,3,", None, ["a", "b", "c"]),
        ("a.csv", "prompt,answer\nx,x\n1,2\n3,4", None, ["x", "1", "3"]),
        ("a.csv", '"a, b, c";prompt\n1;x', None, ["x"]),
        ("a.tsv", "a, b, c\tprompt\n1\t1,250", None, ["1,250"]),
        ("a.tsv", "a\tprompt\nx\t1.250\ny\t0,5", True, ["1250", "0.5"]),
        ("a.json", '{"Prompt": "add", "tests": [{"input": "1"}, {"input": "2"}]}', None, ["add"]),
        ("a.json", '{"prompt": [{"role": "user"}], "tools": [{"name": "f"}]}', None, [[{"role": "user"}]]),
        ("a.jsonl", r'{"prompt": "\ud83d\ude42 \\ud83d"}', None, ["🙂 \\ud83d"]),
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
    rows = [{"answer": "007", "nums": [1, 2], "chat": [{"role": "user"}], "none": None}] * 3
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    assert read_rows(tmp_path / "a.parquet") == rows


def save(rows, path):
    """Writes rows with the library that users would take."""
    frame, kind = pandas.DataFrame(rows), path.name.split(".")[1]
    match kind:
        case "csv" | "tsv":
            frame.to_csv(
                path, sep="\t" if kind == "tsv" else ";" if "semi" in path.name else ",", index="index" in path.name
            )
        case "jsonl":
            frame.to_json(path, orient="records", lines=True, force_ascii=False)
        case "json":
            frame.to_json(path, orient=path.stem)
        case "xlsx":
            frame.to_excel(path, index=False)
        case "parquet":
            frame.to_parquet(path, row_group_size=3)
        case "arrow":
            feather.write_feather(frame, path, compression=path.stem)


@pytest.mark.parametrize(
    "name",
    [
        *("a.csv", "index.csv.gz", "semi.csv", "a.tsv", "a.jsonl", "a.jsonl.gz", "a.xlsx", "a.parquet", "zstd.arrow"),
        *("uncompressed.arrow", "records.json", "columns.json", "index.json", "split.json"),
    ],
)
def test_any_table_survives_being_saved_and_read(tmp_path, name):
    generator = random.Random(name)
    pieces = [*"01a,;.\t\"'\n é🙂\u2028\\{[-", "007", "NA", "null", "1,5", "1.250", "1e3", "prompt", "2024-01-05"]
    for _ in range(8):
        names = generator.sample(["prompt", "answer", "a b", "é", "x.y", "text", 'q"'], generator.randint(1, 4))
        rows = [
            {name: "".join(generator.choices(pieces, k=generator.randrange(5))) for name in names} | {"id": f"r{index}"}
            for index in range(generator.randint(1, 20))
        ]
        save(rows, tmp_path / name)
        assert [row for _, row in files.read_located(tmp_path / name, decimal_comma=False)] == rows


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
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: .* nests past the limit", id="deep"),
        ("a.json", b'[{"a": 1},\n 2]', "row 2: a row must be an object"),
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 1}]}', "unclear what its rows are"),
        ("a.json", b'{"prompt": ["a", "b"], "answer": [1]}', "unclear what its rows are"),
        ("a.json", b'{"prompt": "Solve {q}", "data": [{"q": "1"}]}', "unclear what its rows are"),
        ("a.json", b'{"prompt": {"0": "a"}, "answer": {"0": 1, "1": 2}}', "unclear what its rows are"),
        ("a.json", b'{"0": {"a": 1}, "0": {"a": 2}}', "two values for the key '0'"),
        ("a.json", b"```json\n[]\n```", "line 1: .*```json.* code fences"),
        ("a.jsonl", b'{"a": 1}\n{"a": [{"b": "x\\ud83d"}]}', "line 2: .* half of a character"),
        pytest.param("a.jsonl", b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "line 1: .* limit of 100", id="nested"),
        ("a.csv", b"prompt,answer\n,kg\na,1\nb,2\n", "line 2 looks like a row of units"),
        ("a.csv", b"prompt,answer\n(text),(points)\na,1\n", "line 2 looks like a row of units"),
        ("a.csv", b"prompt,answer\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("a.csv", b"prompt,n,topic\na,1,x\nb,2,x\nc,4,x\nIn all,7,\n", "line 5 looks like a row of totals"),
        ("a.csv", b"Task,,Gold\nprompt,topic,answer\na,x,1\n", "line 2 looks like a second header"),
        ("a.csv", b"prompt,answer\na,1\nprompt,answer\nb,2\n", "line 3 looks like a second header"),
        ("a.tsv", b'prompt\ta\n"Hi\t1\nsix feet 2"\t2\n', "lines 2 to 3 .* stray quotes"),
        ("a.tsv", b"prompt\ta\nx\t12,5\n", "line 2: 12,5 in the column"),
        ("a.csv", b"prompt;answer\nsum;1.250\n", "line 2: 1.250 in the column"),
        ("a.csv", b"Week 3,\nprompt,answer\na,1\n", "line 2: .* no title or other header"),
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


def test_half_a_character_in_a_cell_of_json_is_refused():
    with pytest.raises(UserError, match="half of a character"):
        parse_cell(r'[{"role": "user", "content": "\uD83D"}]')


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "records.json", "a.xlsx", "a.parquet", "zstd.arrow"])
@pytest.mark.parametrize(
    ("limit", "most"), [("FILE_BYTES", 30_000), ("FILE_ROWS", 40), ("FILE_CELLS", 80), ("ROW_CHARACTERS", 900)]
)
def test_a_small_file_that_expands_past_a_limit_is_refused(tmp_path, monkeypatch, name, limit, most):
    save([{"prompt": "x" * 1000, "answer": "y"}] * 50, tmp_path / name)
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(most=most))
    if limit != "ROW_CHARACTERS":
        monkeypatch.setattr(files, "tidy_rows", lambda rows: next(iter(rows)))  # refused before the first row
    with pytest.raises(UserError, match=f"{name}.* over the limit of {most:,}"):
        files.read_located(tmp_path / name)


@pytest.mark.parametrize("limit", ["WORKBOOK_BYTES", "WORKBOOK_ELEMENTS"])
def test_a_workbook_is_measured_before_it_is_opened(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(most=1000))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "<si/>" * 2000)
    with pytest.raises(UserError, match="over the limit of 1,000"):
        read_rows(tmp_path / "a.xlsx")


def test_a_formula_needs_a_stored_value_which_may_be_empty(tmp_path):
    save([{"prompt": "a", "answer": '=""'}], tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="row 2: a formula has no stored value"):
        read_rows(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as written, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as computed:
        for member in written.namelist():
            computed.writestr(member, written.read(member).replace(b'<c r="B2"', b'<c r="B2" t="str"'))
    assert read_rows(tmp_path / "b.xlsx") == [{"prompt": "a", "answer": ""}]


def test_rows_that_differ_in_keys_and_types_read_unchanged(shared):
    path = shared / "data/reward_cases.jsonl"
    with path.open(encoding="utf-8") as file:
        assert read_rows(path) == [json.loads(line) for line in file]


def test_a_decimal_comma_in_a_sheet_leaves_its_stored_numbers_alone(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("prompt", "1,5", 3.142, "1.250"):
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    assert [row["prompt"] for _, row in files.read_located(tmp_path / "a.xlsx", True)] == ["1.5", "3.142", "1250"]
