"""Turns the records of a CSV file or a spreadsheet into rows. The first filled record is the header.

Nothing is dropped on a guess. A record that is probably no data, or a number with two readings, is refused.
"""

import math
import re
from collections.abc import Iterable, Sequence

from rl_dlm.data.rows import Located, column_name, column_names, is_blank
from rl_dlm.errors import UserError, excerpt

Record = tuple[str, list[str]]
"""A line's location, and its cells."""

DECIMAL_COMMA = re.compile(r"[-+\u2212]?(?:\d{1,3}(?:[.\s]\d{3})+|\d+),\d+")
THOUSANDS_POINTS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?:\.\d{3})+")
NOT_THOUSANDS_COMMA = re.compile(rf"(?!-?[1-9]\d{{0,2}},\d{{3}}$){DECIMAL_COMMA.pattern}")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_UNIT = re.compile(r"[-\u2013\u2014]+|\(\D{1,12}\)|\[\D{1,12}\]")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum(me)?|gesamt|[合总總][计計])\s*:?", re.IGNORECASE)
_IF_DATA = "Remove it or, if it is data, save the table as JSON Lines."


class StoredValue(str):
    """A sheet's number or date. Unlike typed text, it does not depend on the writer's decimal mark."""


def table_rows(
    records: Iterable[Record], decimal_comma: bool | None, doubtful: Sequence[re.Pattern[str]], advice: str = ""
) -> list[Located]:
    """Returns the rows under the header.

    Cells that match `doubtful` are refused until `decimal_comma` is set. `advice` is for a row of the wrong width.
    """
    filled = ((location, cells) for location, cells in records if not all(map(is_blank, cells)))
    location, header = next(filled, ("", []))
    column_names([name for name in header if name.strip()], location)
    while header and is_blank(header[-1]):
        header.pop()
    rows: list[Located] = []
    for location, cells in filled:
        if len(cells) < len(header) or not all(map(is_blank, cells[len(header) :])):
            raise UserError(
                f"{location}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)!r:.100}). "
                f"The first row must name the columns, with no title or other header above it{advice}."
            )
        if _is_header(cells[: len(header)], header, is_first=not rows):
            raise UserError(f"{location} looks like a second header, but one row must name all columns. {_IF_DATA}")
        # A column with no name is the index that pandas writes.
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
        rows.append((location, _with_points(row, location, decimal_comma, doubtful)))
    if len(rows) > 1 and _is_units(rows[0][1], rows[1:]):
        raise UserError(f"{rows[0][0]} looks like a row of units, {excerpt(list(rows[0][1].values()))}. {_IF_DATA}")
    if len(rows) > 1 and _is_totals(rows[-1][1], rows[:-1]):
        raise UserError(f"{rows[-1][0]} looks like a row of totals. {_IF_DATA}")
    return rows


def _with_points(
    row: dict[str, str], location: str, decimal_comma: bool | None, doubtful: Sequence[re.Pattern[str]]
) -> dict[str, str]:
    """Rewrites numbers such as 1.250,5 if `decimal_comma` is true."""
    patterns = [DECIMAL_COMMA, THOUSANDS_POINTS] if decimal_comma else doubtful if decimal_comma is None else []
    for name, cell in row.items():
        if not isinstance(cell, StoredValue) and any(pattern.fullmatch(cell.strip()) for pattern in patterns):
            if not decimal_comma:
                raise UserError(
                    f"{location}: {cell.strip():.40} in the column {name!r} may be written with decimal commas, or "
                    "not. Set data.decimal_comma to true or false. `rl-dlm score` takes --decimal-comma or "
                    "--no-decimal-comma."
                )
            cell = re.sub(r"[.\s]", "", cell).replace(",", ".")
        row[name] = str(cell)
    return row


def _is_number(cell: str) -> bool:
    return len(cell) < 40 and bool(_NUMBER.fullmatch(cell.strip()))


def _numbers(rows: Sequence[Located], name: str) -> list[float]:
    """Returns a column's filled cells if all are numbers, and else none."""
    cells = [row[name] for _, row in rows if row[name].strip()]
    return list(map(float, cells)) if all(map(_is_number, cells)) else []


def _has_gap(row: dict[str, str], others: Sequence[Located]) -> bool:
    """Tells whether a row lacks a cell that all others fill."""
    gaps = (name for name, cell in row.items() if is_blank(cell) or _UNIT.fullmatch(cell.strip()))
    return any(all(other[name].strip() and not _UNIT.fullmatch(other[name]) for _, other in others) for name in gaps)


def _is_header(cells: list[str], header: list[str], is_first: bool) -> bool:
    """Tells whether a record repeats the header, as in joined files, or names the columns under a group's name."""
    if len(header) > 1 and all(column_name(a) == column_name(b) for a, b in zip(cells, header, strict=True)):
        return True
    if not is_first or any(map(_is_number, cells)):
        return False
    start = next(index for index, name in enumerate(header) if name.strip())
    return any(is_blank(name) and not is_blank(cell) for name, cell in zip(header[start:], cells[start:], strict=True))


def _is_units(row: dict[str, str], below: Sequence[Located]) -> bool:
    """Tells whether a row has short words above numbers, and nothing but units above texts."""
    filled = {name: cell.strip() for name, cell in row.items() if cell.strip()}
    if any(len(cell) > 14 or _is_number(cell) for cell in filled.values()):
        return False
    above_numbers = [name for name in filled if _numbers(below, name)]
    above_texts = [cell for name, cell in filled.items() if name not in above_numbers]
    return bool(above_numbers) and all(map(_UNIT.fullmatch, above_texts)) and _has_gap(row, below)


def _is_totals(row: dict[str, str], above: Sequence[Located]) -> bool:
    """Tells whether a row has only numbers beside a label, which says so or else stands by a column's sum."""
    labels = [cell.strip() for cell in row.values() if cell.strip() and not _is_number(cell.replace(",", ""))]
    if len(row) < 2 or len(labels) > 1:
        return False
    columns = [(float(cell), _numbers(above, name)) for name, cell in row.items() if _is_number(cell)]
    sums = [numbers for total, numbers in columns if numbers and math.isclose(sum(numbers), total)]
    if labels and _TOTAL.fullmatch(labels[0]):  # which may also be a word to train on
        return bool(sums) or not any(numbers for _, numbers in columns) or _has_gap(row, above)
    return any(sum(map(bool, numbers)) > 2 for numbers in sums) and _has_gap(row, above)
