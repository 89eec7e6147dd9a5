"""Reads the one filled sheet of an Excel file."""

import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from rl_dlm.data import limits
from rl_dlm.data.tables import Record, StoredValue
from rl_dlm.errors import UserError


def sheet_records(path: Path) -> list[Record]:
    """Returns the filled rows as text, all of one width."""
    limits.WORKBOOK_BYTES.check(path.stat().st_size, path)
    try:
        with zipfile.ZipFile(path) as archive:
            limits.WORKBOOK_BYTES.check(sum(member.file_size for member in archive.infolist()), path)
            parts = map(archive.read, archive.infolist())
            limits.WORKBOOK_ELEMENTS.check(sum(part.count(b"<") - part.count(b"</") for part in parts), path)
        sheets = _filled_sheets(path)
    except UserError:
        raise
    except Exception as error:  # zipfile, the XML parsers and openpyxl share no base class
        raise UserError(f"{path} is not a readable Excel file: {error!s:.200}".partition("\n")[0]) from None
    if len(sheets) > 1:
        raise UserError(f"{path} has several sheets with cells ({', '.join(sheets)}). Save each in its own file.")
    rows = next(iter(sheets.values()), {})
    columns = sorted(set().union(*rows.values()))
    limits.FILE_CELLS.check(len(rows) * len(columns), path)
    return [(f"{path}, row {number}", [row.get(column, "") for column in columns]) for number, row in rows.items()]


def _rows(path: Path, data_only: bool) -> Iterator[tuple[str, int, Any]]:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store too small a size
            for number, row in enumerate(sheet.rows, 1):
                limits.FILE_ROWS.check(number, path)
                if row:
                    yield sheet.title, number, row


def _filled_sheets(path: Path) -> dict[str, dict[int, dict[int, str]]]:
    """Returns the filled cells by sheet, row and column. A formatted cell in a far corner then costs nothing."""
    sheets: dict[str, dict[int, dict[int, str]]] = {}
    cells = characters = 0
    for (title, number, row), (_, _, written) in zip(_rows(path, True), _rows(path, False), strict=True):
        stored = [cell for cell in row if cell is not EMPTY_CELL]
        # The type `str` marks a formula whose stored value is an empty text.
        if any(c.value is None and c.data_type != "str" and written[c.column - 1].data_type == "f" for c in stored):
            raise UserError(f"{path}, row {number}: a formula has no stored value. Open the file, and save it again.")
        if texts := {cell.column: _text(cell.value) for cell in stored if cell.value not in (None, "")}:
            sheets.setdefault(title, {})[number] = texts
        cells, characters = cells + len(row), characters + sum(map(len, texts.values()))
        limits.FILE_CELLS.check(cells, path)
        limits.FILE_BYTES.check(characters, path)  # cells may share one long text
    return sheets


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n")  # Excel's spelling of CRLF
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return StoredValue(f"{value:.15g}" if isinstance(value, float) else value)  # a sheet shows 15 digits
