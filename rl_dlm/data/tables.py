"""Turns the records of a CSV file or a spreadsheet into rows: finds the header, and reads decimal commas."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from rl_dlm.data.rows import Located, column_names, is_blank, usual_columns
from rl_dlm.errors import UserError

logger = logging.getLogger(__name__)

Record = tuple[str, list[str]]
"""A line's location, and its cells."""
MAX_TITLE_LINES = 10
_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:[.\s]\d{3})+|\d+),\d+")
_THOUSANDS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_WHOLE = re.compile(r"-?(?:\d{1,3}(?:\s\d{3})+|\d+)")  # 3.142 beside 1,5 could be either kind


def _filled(cells: list[str]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _header_place(first: list[Record]) -> int:
    """Counts the lines above the header: the first line with usual names, or else the first of several cells."""
    lines = [cells for _, cells in first]
    if not lines or usual_columns(next((cells for cells in lines if _filled(cells)), [])):
        return 0
    if place := next((at for at, cells in enumerate(lines) if usual_columns(cells) > 1), 0):
        return place
    place = next((at for at, cells in enumerate(lines) if _filled(cells) > 1), 0)
    titles = list(filter(_filled, lines[:place]))
    if not titles or is_blank(titles[0][0]):  # pandas leaves its index's name out
        return 0
    # A title is padded out or set apart. Otherwise this is one column, in which a later cell lacks its quotes.
    return place if len(titles) < place or len(titles[0]) > 1 else 0


def table_rows(records: Iterable[Record], advice: str = "") -> Iterator[Located]:
    """Yields the rows under the header. `advice` is for a row with too many or too few cells."""
    records = iter(records)
    first = list(islice(records, MAX_TITLE_LINES + 1))
    place = _header_place(first)
    if any(_filled(cells) for _, cells in first[:place]):
        logger.warning("%s is taken as the header, and what is above it as a title.", first[place][0])
    filled = (record for record in chain(first[place:], records) if _filled(record[1]))
    location, header = next(filled, ("", []))
    column_names([name for name in header if name.strip()], location)
    while header and is_blank(header[-1]):
        header.pop()
    cells = header
    for location, cells in filled:
        if len(cells) < len(header) or _filled(cells[len(header) :]):
            raise UserError(
                f"{location}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)!r:.100}). "
                f"The first row must name the columns{advice}."
            )
        # A column with no name is the index that pandas writes.
        yield location, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    if cells is not header and re.fullmatch(r"(grand )?totals?:?", cells[0].strip().lower()):
        logger.warning("%s looks like a row of totals, and is read like any other. Remove it if it is one.", location)


def with_decimal_points(rows: list[Located]) -> list[Located]:
    """Rewrites the columns of numbers with decimal commas, which spreadsheets save between semicolons."""
    for name in rows[0][1] if rows else ():
        cells = [(location, row, row[name].strip()) for location, row in rows if row[name].strip()]
        commas = [(location, text) for location, _, text in cells if _DECIMAL_COMMA.fullmatch(text)]
        certain = [(location, text) for location, text in commas if not _THOUSANDS_COMMA.fullmatch(text)]
        if not commas:
            continue
        location, text = (certain or commas)[0]
        if certain and all(_DECIMAL_COMMA.fullmatch(each) or _WHOLE.fullmatch(each) for *_, each in cells):
            logger.warning(
                "%s: the column %r has decimal commas, as in %s. They are read as points.", location, name, text
            )
            for _, row, each in cells:
                row[name] = re.sub(r"[.\s]", "", each).replace(",", ".")
        else:
            logger.warning(
                "%s: %s in the column %r stays as it is. If these are decimal commas, write points.",
                location,
                text,
                name,
            )
    return rows
