"""Turns the records of a CSV file or a spreadsheet into rows. The first filled record is the header."""

import re
from collections.abc import Iterable, Iterator

from rl_dlm.data.rows import Located, column_names, is_blank
from rl_dlm.errors import UserError

Record = tuple[str, list[str]]
"""A line's location, and its cells."""
_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:[.\s]\d{3})+|\d+),\d+")
_THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}(?:[.\s]\d{3})+")


def table_rows(records: Iterable[Record], advice: str = "") -> Iterator[Located]:
    """Yields the rows under the header. `advice` is for a row with too many or too few cells."""
    filled = ((location, cells) for location, cells in records if not all(map(is_blank, cells)))
    location, header = next(filled, ("", []))
    column_names([name for name in header if name.strip()], location)
    while header and is_blank(header[-1]):
        header.pop()
    for location, cells in filled:
        if len(cells) < len(header) or not all(map(is_blank, cells[len(header) :])):
            raise UserError(
                f"{location}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)!r:.100}). "
                f"The first row must name the columns, with no title above it{advice}."
            )
        # A column with no name is the index that pandas writes.
        yield location, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def read_commas(rows: Iterable[Located], decimal_comma: bool | None, is_ambiguous: bool) -> Iterator[Located]:
    """Rewrites numbers such as 1.250,5 if `decimal_comma` is set. Refuses them where the table may mean either."""
    for location, row in rows:
        for name, cell in row.items():
            has_comma = _DECIMAL_COMMA.fullmatch(cell.strip())
            if has_comma and is_ambiguous and decimal_comma is None:
                raise UserError(
                    f"{location}: is the comma of {cell} in the column {name!r} a decimal one? Set data.decimal_comma "
                    "to true or false. `rl-dlm score` takes --decimal-comma or --no-decimal-comma."
                )
            if decimal_comma and (has_comma or _THOUSANDS_POINTS.fullmatch(cell.strip())):
                row[name] = re.sub(r"[.\s]", "", cell).replace(",", ".")
        yield location, row
