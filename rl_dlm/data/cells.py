"""Values out of a row. The caller adds the row's place to each error."""

import ast
import json
from typing import Any

from rl_dlm.data.files import Row, is_blank
from rl_dlm.errors import UserError


def cell(row: Row, name: str, *aliases: str) -> Any:
    """The first of these columns that is filled."""
    present = [column for column in (name, *aliases) if column in row]
    for column in present:
        if not is_blank(row[column]):
            return row[column]
    if present:
        raise UserError(f"the column {present[0]!r} is empty. Fill it, or remove the row.")
    raise UserError(
        f"no column {' or '.join(map(repr, (name, *aliases)))}. The row has {list(row)!r:.300}. "
        f"Name the right one with data.columns, as in {{{name}: your_column}}."
    )


def text_cell(row: Row, name: str, *aliases: str) -> str:
    value = cell(row, name, *aliases)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{name!r} must be text, not {value!r:.60}.")
    return str(value).strip()


def as_list(value: Any) -> Any:
    """The list that a CSV cell spells as JSON or, as pandas saves it, as Python. Any other value is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value
