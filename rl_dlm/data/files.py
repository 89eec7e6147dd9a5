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
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rl_dlm.data import limits
from rl_dlm.data.json_layouts import rows_of_object
from rl_dlm.data.rows import Located, tidy_rows
from rl_dlm.data.tables import DECIMAL_COMMA, NOT_THOUSANDS_COMMA, THOUSANDS_POINTS, Record, table_rows
from rl_dlm.errors import UserError, excerpt
from rl_dlm.rewards.cells import MAX_NESTING, Row

_EXCEL_HINT = "sep="  # a first line that only names the separator
_NOT_SEPARATORS = bytes(set(range(256)) - set(b"\n\r,;\t[{"))
_LIST_OF_NUMBERS = b"0123456789.+-eE[], \t\r\nnul"
# Spreadsheets separate by semicolons where the comma is the decimal mark, and by tabs anywhere.
_DOUBTFUL = {",": [], ";": [DECIMAL_COMMA, THOUSANDS_POINTS], "\t": [NOT_THOUSANDS_COMMA]}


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


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst)$", "", path.name.lower())).suffix


def _read_file(path: Path, decimal_comma: bool | None) -> list[Located]:
    suffix = _suffix(path)
    if suffix not in _READERS | _TABLES:
        raise UserError(f"{path}: cannot read this kind of file. Use one of {', '.join(_READERS | _TABLES)}.")
    try:
        limits.FILE_BYTES.check(path.stat().st_size, path)
        if suffix not in (".parquet", ".arrow", ".xlsx"):
            _measure_text(path)
        return tidy_rows(_TABLES[suffix](path, decimal_comma) if suffix in _TABLES else _READERS[suffix](path))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}".partition("\n")[0]) from None


def _open(path: Path) -> Any:
    if path.suffix.lower() == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(str(path), "zstd")
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _measure_text(path: Path) -> None:
    """Checks the limits by counting bytes, in constant memory and without parsing."""
    size = lines = objects = cells = 0
    is_document, longest_row = _suffix(path) == ".json", 4 * limits.ROW_CHARACTERS.most + 1  # in bytes of UTF-8
    with _open(path) as file:
        while chunk := file.read(longest_row):
            separators = chunk.translate(None, _NOT_SEPARATORS)
            breaks = max(separators.count(b"\n"), separators.count(b"\r"))
            is_one_text = b'"' not in chunk and chunk.strip(_LIST_OF_NUMBERS) if is_document else not breaks
            if is_one_text and len(chunk) == longest_row:
                raise limits.ROW_CHARACTERS.error(path)
            size, lines, cells = size + len(chunk), lines + breaks, cells + len(separators)
            objects += chunk.count(b'{"') + chunk.count(b"{},") if is_document else 0
            limits.FILE_BYTES.check(size, path)
            limits.FILE_ROWS.check(max(lines, objects), path)
            limits.FILE_CELLS.check(cells, path)


def _lines(path: Path) -> Iterator[str]:
    with io.TextIOWrapper(_open(path), encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.ROW_CHARACTERS.most + 1), ""), 1):
            limits.ROW_CHARACTERS.check(len(line), f"{path}, line {number}")
            yield line


def _without_clashes(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    if len(found) < len(pairs) and (clashes := [key for key, value in pairs if value != found[key]]):
        raise KeyError(clashes[0])
    return found


_JSON = json.JSONDecoder(object_pairs_hook=_without_clashes)


def _parse_json(text: str, path: Path, first_line: int, advice: str = "") -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON at column {error.colno}, near "
            f"{excerpt(near)}: {error.msg}. JSON has no comments, code fences or trailing commas.{advice}"
        ) from None
    except KeyError as key:
        raise UserError(f"{path}, line {first_line}: an object has two values for the key {key}. Keep one.") from None
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: the JSON nests past the limit of {MAX_NESTING} levels.") from None
    except ValueError:
        raise UserError(f"{path}, line {first_line}: a number has too many digits. Put it in quotes.") from None


def _read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    advice = " Each line must be one whole object; a single JSON document needs the suffix .json."
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number, advice)


def _read_json(path: Path) -> Iterable[tuple[str, Any]]:
    with io.TextIOWrapper(_open(path), encoding="utf-8-sig") as file:
        text = file.read(limits.ROW_CHARACTERS.most)
        if not text.strip() or re.match(r"\s*\{.*\}[ \t]*\n\s*\S", text):
            return _read_jsonl(path)  # `Dataset.to_json` writes JSON Lines under this suffix
        text += file.read()
    document = _parse_json(text, path, 1)
    rows = rows_of_object(document, path) if isinstance(document, dict) else document
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1))


def _records(path: Path, delimiter: str, **options: Any) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS.most))
    reader = csv.reader(_lines(path), delimiter=delimiter, strict=True, **options)
    line = 1
    try:
        for cells in reader:
            # Many TSV files have no quoting. Two stray quotes in one would join the rows between them.
            spanned = "\t".join(cells).split("\n") if delimiter == "\t" and reader.line_num > line else []
            if spanned and len(cells) > 1 and all(each.count("\t") == len(cells) - 1 for each in spanned):
                raise UserError(
                    f"{path}, lines {line} to {reader.line_num} are one row with a quoted cell, or several rows with "
                    "stray quotes. Save the table as CSV or JSON Lines."
                )
            if not (line == 1 and cells[:1] == [_EXCEL_HINT]):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell that opens with a quote must close with one, "
            f"and quotes inside it are doubled. A row holds at most {limits.ROW_CHARACTERS.most:,} characters."
        ) from error


def _read_table(path: Path, decimal_comma: bool | None) -> list[Located]:
    header = re.sub(r'"[^"]*"', "name", next(filter(str.strip, _lines(path)), ""))
    is_tsv = _suffix(path) == ".tsv"
    delimiter = "\t" if is_tsv and "\t" in header else max("\t,;" if is_tsv else ",;\t", key=header.count)
    # Spaces after separators are layout only if the header has them too: elsewhere they may indent code.
    records = _records(path, delimiter, skipinitialspace=f"{delimiter} " in header)
    return table_rows(
        records, decimal_comma, _DOUBTFUL[delimiter], f", and a cell that holds {delimiter!r} needs quotes"
    )


def _read_text(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path), 1):
        yield f"{path}, line {number}", dict.fromkeys(("prompt", "text"), line.rstrip("\n"))


def _read_spreadsheet(path: Path, decimal_comma: bool | None) -> list[Located]:
    from rl_dlm.data.spreadsheets import sheet_records

    return table_rows(sheet_records(path), decimal_comma, [DECIMAL_COMMA])


def _read_columnar(path: Path) -> Iterable[tuple[str, Any]]:
    from rl_dlm.data.columnar import read_columnar

    return read_columnar(path)


_READERS: dict[str, Callable[[Path], Iterable[tuple[str, Any]]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".parquet": _read_columnar,
    ".arrow": _read_columnar,
    ".txt": _read_text,
}
_TABLES = {".csv": _read_table, ".tsv": _read_table, ".xlsx": _read_spreadsheet}
