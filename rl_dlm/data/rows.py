"""Rows: their column names, the checks that all sources share, and paths into their nested cells."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from rl_dlm.data import limits
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row, check_contents, header_advice, parse_cell

Located = tuple[str, Row]
"""A row's location for error messages, such as `train.csv, line 7`, and the row."""

VERL_GOLD = "reward_model.ground_truth"


def column_name(name: str) -> str:
    return name.strip().lower()


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or (isinstance(cell, float) and math.isnan(cell))


def column_names(names: Iterable[str], location: str) -> list[str]:
    folded = [column_name(name) for name in names]
    if len(set(folded)) < len(folded):
        repeated = next(a for a, b in itertools.pairwise(sorted(folded)) if a == b)
        raise UserError(f"{location}: two columns are named {repeated!r} (case does not matter). Rename one.")
    return folded


def cell_at(row: Row, path: str) -> Any:
    """Returns a column's cell, or follows a path such as `extra_info.tests.0` into one. Raises KeyError if it ends."""
    if path in row:
        return row[path]
    value: Any = row
    for part in path.split("."):
        value = parse_cell(value, objects=True)
        items = value.items() if isinstance(value, Mapping) else enumerate(value if isinstance(value, list) else ())
        value = {column_name(str(key)): inner for key, inner in items}[part]
    return value


def has_cell(row: Row, path: str) -> bool:
    try:
        cell_at(row, path)
    except KeyError:
        return False
    return True


def with_columns(rows: list[Located], columns: Mapping[str, str], setting: str) -> list[Located]:
    """Copies the cell at each path to a column of the given name. `setting` is what the user wrote that in."""
    for ours, path in columns.items():
        if rows and not any(has_cell(row, path) for _, row in rows):
            nested = (
                [name, *(f"{name}.{key}" for key in cell)] if isinstance(cell, Mapping) else [name]
                for _, row in rows[:100]
                for name, cell in row.items()
            )
            raise UserError(
                f"{rows[0][0]}: no column {path!r}, which {setting} gives for {ours!r}. "
                f"The data has {sorted(set().union(*nested))!r:.300}. {header_advice(rows[0][1], path)}".rstrip()
            )
    return [
        (location, row | {ours: cell_at(row, path) if has_cell(row, path) else None for ours, path in columns.items()})
        for location, row in rows
    ]


def tidy_rows(records: Iterable[tuple[str, Any]]) -> list[Located]:
    """Checks that records are rows within the limits, lower-cases their column names and skips blank rows.

    A row in verl's layout also gets its gold as `answer`.
    """
    rows = []
    for location, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{location}: a row must be an object such as {{"prompt": "..."}}, not {record!r:.60}.')
        spelled = repr(record)
        limits.ROW_CHARACTERS.check(len(spelled), location)
        try:
            check_contents(record, spelled)
        except UserError as error:
            raise UserError(f"{location}: {error}") from None
        if not all(map(is_blank, record.values())):
            row = dict(zip(column_names(record, location), record.values(), strict=True))
            if "answer" not in row and ("reward_model" in row or VERL_GOLD in row) and has_cell(row, VERL_GOLD):
                row["answer"] = cell_at(row, VERL_GOLD)
            rows.append((location, row))
    return rows
