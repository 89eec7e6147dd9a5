"""Reads the cells that a row must have. The caller adds the row's location to each error."""

from typing import Any

from rl_dlm.data.rows import is_blank
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row, header_advice


def required_cell(row: Row, name: str, *aliases: str) -> Any:
    """Returns the first of these cells that is filled, or raises UserError."""
    present = [column for column in (name, *aliases) if column in row]
    for column in present:
        if not is_blank(row[column]):
            return row[column]
    if present:
        raise UserError(f"the column {present[0]!r} is empty. Fill it, or remove the row.")
    advice = (
        header_advice(row, name, *aliases) or f"Name the right one with data.columns, as in {{{name}: your_column}}."
    )
    raise UserError(f"no column {' or '.join(map(repr, (name, *aliases)))}. The row has {list(row)!r:.300}. {advice}")


def required_text(row: Row, name: str, *aliases: str) -> str:
    value = required_cell(row, name, *aliases)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{name!r} must be text, not {value!r:.60}.")
    return str(value).strip()


def required_prompt(row: Row, *aliases: str) -> Any:
    """Returns a task's problem: a chat as it is, or else text."""
    value = required_cell(row, "prompt", *aliases)
    return value if isinstance(value, list) else required_text(row, "prompt", *aliases)
