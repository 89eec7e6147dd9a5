"""Turns the records of a CSV file or a spreadsheet into rows. The first filled record is the header."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from rl_dlm.data.rows import Located, column_names, is_blank
from rl_dlm.errors import UserError

logger = logging.getLogger(__name__)

Record = tuple[str, list[str]]
"""A line's location, and its cells."""
DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:[.\s]\d{3})+|\d+),\d+")
THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")


def table_rows(records: Iterable[Record], advice: str = "") -> Iterator[Located]:
    """Yields the rows under the header. `advice` is for a row with too many or too few cells."""
    filled = ((location, cells) for location, cells in records if not all(map(is_blank, cells)))
    location, header = next(filled, ("", []))
    column_names([name for name in header if name.strip()], location)
    while header and is_blank(header[-1]):
        header.pop()
    cells = header
    for location, cells in filled:
        if len(cells) < len(header) or not all(map(is_blank, cells[len(header) :])):
            raise UserError(
                f"{location}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)!r:.100}). "
                f"The first row must name the columns, with no title above it{advice}."
            )
        # A column with no name is the index that pandas writes.
        yield location, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    if cells is not header and re.fullmatch(r"(grand )?totals?:?", cells[0].strip().lower()):
        logger.warning("%s looks like a row of totals, and is read like any other. Remove it if it is one.", location)


def read_commas(rows: list[Located], decimal_comma: bool | None, doubtful: Sequence[re.Pattern[str]]) -> list[Located]:
    """Rewrites numbers such as 1.250,5 if `decimal_comma` is set. Until it is, refuses `doubtful` cells."""
    for location, row in rows:
        for name, cell in ((name, cell.strip()) for name, cell in row.items()):
            is_doubtful = any(pattern.fullmatch(cell) for pattern in doubtful)
            if is_doubtful and decimal_comma is None:
                raise UserError(
                    f"{location}: {cell} in the column {name!r} may be written with decimal commas, or not. Set "
                    "data.decimal_comma to true or false. `rl-dlm score` takes --decimal-comma or --no-decimal-comma."
                )
            if decimal_comma and (is_doubtful or DECIMAL_COMMA.fullmatch(cell)):
                row[name] = re.sub(r"[.\s]", "", cell).replace(",", ".")
    return rows
