"""Says which task a row belongs to, for a run's figures by task and for its curriculum."""

from collections.abc import Sequence
from typing import Any

from rl_dlm.data.rows import cell_at, column_name, has_cell, is_blank
from rl_dlm.errors import UserError, excerpt
from rl_dlm.rewards.cells import Row

MAX_TASKS, MAX_NAME = 100, 100
NO_TASK = "none"


class MixedRow(dict[str, Any]):
    """A row of a mix. Its source is no column, since a row may have a column of any name."""

    source: str


def task_name(value: Any) -> str:
    """Spells a cell as a task's name. A slash would blur where that ends in a metric's name."""
    if isinstance(value, float) and value.is_integer():  # a column of numbers with a gap in it
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return NO_TASK if is_blank(value) else text.strip().replace("/", "%2F")


def tasks_of(rows: Sequence[Row], column: str | None) -> Sequence[str | None]:
    """Returns each row's cell in the column, or else its source in a mix, or else None."""
    if column is None:
        return [row.source if isinstance(row, MixedRow) else None for row in rows]
    path = next((name for name in (column, column_name(column)) if any(has_cell(row, name) for row in rows)), None)
    if path is None:
        if rows:
            raise UserError(
                f"data.task_column: no row has {column!r}. Set it to null, or to one of: {', '.join(rows[0])}."
            )
        return []
    tasks = [task_name(cell_at(row, path) if has_cell(row, path) else None) for row in rows]
    if (count := len(set(tasks))) > MAX_TASKS or len(max(tasks, key=len)) > MAX_NAME:
        raise UserError(
            f"data.task_column: {column!r} has {count:,} values, such as {excerpt(max(tasks, key=len), 60)}. "
            f"Choose a column with at most {MAX_TASKS}, of up to {MAX_NAME} characters."
        )
    return tasks
