"""Reads rows from JSON, CSV, spreadsheet, Parquet, Arrow and text files.

`datasets` is not used here: it guesses one type for each column, which turns `007` into 7 and refuses rows that
differ, and it imports torch.
"""

import csv
import glob
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any, TextIO

from rl_dlm.data.rows import MAX_ROW_CHARACTERS, Located, tidy_rows, too_long
from rl_dlm.data.tables import DECIMAL_COMMA, THOUSANDS_POINTS, Record, read_commas, table_rows
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

MAX_FILE_CHARACTERS = 1_000_000_000
_EXCEL_HINT = "sep="  # a first line that only names the separator


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path))) and not path.exists()


def read_rows(path: str | Path) -> list[Row]:
    """Reads a file's rows, with column names in lower case. Blank rows are skipped, and text stays text."""
    return [row for _, row in read_located(path)]


def read_located(path: str | Path, decimal_comma: bool | None = None) -> list[Located]:
    """Reads a file, or all that match a pattern, as `read_rows` does, and pairs each row with its location."""
    path = Path(path).expanduser()
    if not is_pattern(path):
        return _read_file(path, decimal_comma)
    folder = next(parent for parent in path.parents if parent.is_dir())  # its own name may hold brackets
    if not (names := sorted(glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True))):  # noqa: PTH207
        raise UserError(f"{path}: no file matches this pattern.")
    return [row for name in names for row in _read_file(folder / name, decimal_comma)]


def _read_file(path: Path, decimal_comma: bool | None) -> list[Located]:
    suffix = Path(re.sub(r"\.(gz|zst)$", "", path.name.lower())).suffix
    if suffix not in _READERS | _TABLES:
        raise UserError(f"{path}: cannot read this kind of file. Use one of {', '.join(_READERS | _TABLES)}.")
    try:
        if path.stat().st_size > MAX_FILE_CHARACTERS:
            raise _too_large(path)
        if suffix in _TABLES:
            return tidy_rows(_TABLES[suffix](path, decimal_comma))
        return tidy_rows(_READERS[suffix](path))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} is over the limit of {MAX_FILE_CHARACTERS:,} characters. Use a part of it.")


def _open(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    if path.suffix.lower() == ".zst":
        import pyarrow

        return io.TextIOWrapper(pyarrow.CompressedInputStream(str(path), "zstd"), encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _lines(path: Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yields a file's lines in bounded reads, so that an endless line or a gzip bomb cannot fill the memory."""
    total = 0
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            total += len(line)
            if total > MAX_FILE_CHARACTERS:
                raise _too_large(path)
            if len(line) > limit:
                raise too_long(f"{path}, line {number}")
            yield line


def _parse_json(text: str, path: Path, first_line: int, advice: str = "") -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON at column {error.colno}: {error.msg}.{advice}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: the JSON nests too deeply or has too long a number.") from None


def _read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    advice = " Each line must be one whole object; a single JSON document needs the suffix .json."
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(line, path, number, advice)


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    text = "".join(_lines(path, MAX_FILE_CHARACTERS))
    first, _, rest = text.strip().partition("\n")
    if not first or (rest and first.startswith("{") and first.rstrip().endswith("}")):
        yield from _read_jsonl(path)  # `Dataset.to_json` writes JSON Lines under this suffix
        return
    document = _parse_json(text, path, 1)
    if isinstance(document, dict):
        try:
            document = _rows_of_object(document)
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{path} is an object with the keys {list(document)!r:.100}, and it is unclear what its rows are. "
                "Save them as a list of objects, also if there is only one."
            ) from None
    for number, record in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{path}, row {number}", record


def _holds_objects(cells: list[Any]) -> bool:
    return bool(cells) and isinstance(cells[0], dict)


def _rows_of_object(document: Row) -> list[Any]:
    """Reads an object that is one row, or a table in one of pandas' layouts, or that holds one list of rows."""
    values = list(document.values())
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    tables = [value for value in lists.values() if _holds_objects(value) and not {"role", "from"} & value[0].keys()]
    if document.keys() - {"index"} == {"columns", "data"} and not tables:
        return [dict(zip(map(str, document["columns"]), cells, strict=True)) for cells in document["data"]]
    if all(map(str.isdigit, document)):
        return values
    if all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):
        return [{name: column[index] for name, column in document.items()} for index in values[0]]
    if len(tables) == 1 and not document.keys() & {"prompt", "question", "problem"}:
        return tables[0]
    if len(lists) == len(document) > len(tables) and not any(
        _holds_objects(value) and value not in tables for value in values
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if tables or all(isinstance(value, dict) for value in values):
        raise ValueError
    return [document]


def _records(path: Path, delimiter: str, **options: Any) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(_lines(path), delimiter=delimiter, strict=True, **options)
    line = 1
    try:
        for cells in reader:
            if not (line == 1 and cells[:1] == [_EXCEL_HINT]):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell that opens with a quote must close with one, "
            f"and quotes inside it are doubled. A row holds at most {MAX_ROW_CHARACTERS:,} characters."
        ) from error


def _read_table(path: Path, decimal_comma: bool | None) -> list[Located]:
    header = next(filter(str.strip, _lines(path)), "")
    delimiter = max("\t,;" if ".tsv" in path.name.lower() else ",;\t", key=header.count)
    # Spaces after separators are layout only if the header has them too: elsewhere they may indent code.
    records = _records(path, delimiter, skipinitialspace=f"{delimiter} " in header)
    rows = table_rows(records, f", and a cell that holds {delimiter!r} needs quotes")
    # Spreadsheets save with semicolons where the comma is the decimal mark.
    return read_commas(list(rows), decimal_comma, [DECIMAL_COMMA, THOUSANDS_POINTS] if delimiter == ";" else [])


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)  # as a sheet shows it


def _sheets(path: Path, data_only: bool) -> dict[str, list[list[str]]]:
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store too small a size
        return {sheet.title: [list(map(_cell_text, row)) for row in sheet.values] for sheet in book.worksheets}


def _read_spreadsheet(path: Path, decimal_comma: bool | None) -> list[Located]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_FILE_CHARACTERS:
                raise _too_large(path)
        sheets, formulas = _sheets(path, data_only=True), _sheets(path, data_only=False)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable Excel file: {error}") from None
    filled = {title: rows for title, rows in sheets.items() if any(map(any, rows))}
    if len(filled) > 1:
        raise UserError(f"{path} has several sheets with cells ({', '.join(filled)}). Save each in its own file.")
    rows = next(iter(filled.values()), [])
    for number, (values, written) in enumerate(zip(rows, formulas.get(next(iter(filled), ""), []), strict=True), 1):
        if any(formula.startswith("=") and not value for value, formula in zip(values, written, strict=True)):
            raise UserError(f"{path}, row {number}: a formula has no stored value. Open the file, and save it again.")
    width = max(map(len, rows), default=0)
    records = ((f"{path}, row {number}", row + [""] * (width - len(row))) for number, row in enumerate(rows, 1))
    return read_commas(list(table_rows(records)), decimal_comma, [DECIMAL_COMMA])  # a stored number has a true point


def _read_text(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path), 1):
        yield f"{path}, line {number}", dict.fromkeys(("prompt", "text"), line.rstrip("\n"))


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    with pyarrow.memory_map(str(path)) as source:
        if path.suffix.lower() == ".parquet":
            yield from ParquetFile(source).iter_batches(batch_size=256)
        elif source.read_at(6, 0) == b"ARROW1":
            yield from pyarrow.ipc.open_file(source).read_all().to_batches()
        else:  # as `datasets` writes it
            yield from pyarrow.ipc.open_stream(source)


def _read_batches(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow

    try:
        number = size = 0
        for batch in _batches(path):
            size += batch.nbytes
            if size > MAX_FILE_CHARACTERS:
                raise _too_large(path)
            for record in batch.to_pylist():
                number += 1
                yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable {path.suffix[1:].title()} file: {error}") from None


_READERS: dict[str, Callable[[Path], Iterable[tuple[str, Any]]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".parquet": _read_batches,
    ".arrow": _read_batches,
    ".txt": _read_text,
}


_TABLES = {".csv": _read_table, ".tsv": _read_table, ".xlsx": _read_spreadsheet}
