"""Finds the rows of a JSON document that is an object, and refuses one whose rows are unclear."""

import re
from typing import Any

from rl_dlm.data.rows import column_name
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

_KEYS_OF_A_ROW = {"prompt", "question", "problem", "completion", "text", "messages", "conversations", "chosen"}
_LIST_IN_A_ROW = re.compile("tests|cases|choices|options|tools|answers|solutions", re.IGNORECASE)


def rows_of_object(document: Row, location: object) -> list[Any]:
    """Reads an object that is one row, or a table in one of pandas' layouts, or that holds one list of rows."""
    try:
        return _rows(document)
    except (TypeError, ValueError):
        raise UserError(
            f"{location} is an object with the keys {list(document)!r:.100}, and it is unclear what its rows are. "
            "Save them as a list of objects, also if there is only one."
        ) from None


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows(document: Row) -> list[Any]:
    values = list(document.values())
    objects = {key: value for key, value in document.items() if _holds_objects(value)}
    tables = {key: value for key, value in objects.items() if not {"role", "from"} & value[0].keys()}  # not chats
    is_row = any(column_name(key) in _KEYS_OF_A_ROW for key in document.keys() - tables.keys())
    if document.keys() - {"index"} == {"columns", "data"} and not tables:
        if len(set(names := list(map(str, document["columns"])))) < len(names):
            raise ValueError
        return [dict(zip(names, cells, strict=True)) for cells in document["data"]]
    if all(map(str.isdigit, document)):
        return values
    if all(isinstance(value, dict) for value in values):
        if not all(map(str.isdigit, values[0])) or any(column.keys() != values[0].keys() for column in values):
            raise ValueError
        return [{name: column[index] for name, column in document.items()} for index in values[0]]
    if len(tables) == 1 and not is_row:
        return next(iter(tables.values()))
    if all(isinstance(value, list) for value in values) and len(document) > len(objects) == len(tables):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    for key, table in tables.items():
        if not (is_row and _LIST_IN_A_ROW.search(key)) or "prompt" in map(column_name, table[0]):
            raise ValueError
    return [document]
