"""Reads the cells of a row, as tables and data frames save them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Row = dict[str, Any]


def is_chat(prompt: Any) -> bool:
    """Tells a list of messages from a text and from a list of ids."""
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def cell(row: Row, *names: str) -> Any:
    """Returns the first of these cells that is filled, or None. Tables spell an empty cell as None, NaN or blanks."""
    for name in names:
        value = row.get(name)
        if hasattr(value, "tolist"):
            value = value.tolist()  # type: ignore[union-attr]
        if value is not None and value == value and (not isinstance(value, str) or value.strip()):
            return value
    return None


def parse_cell(value: Any, objects: bool = False) -> Any:
    """Parses a list, or with `objects` also a dict, that was saved as JSON or Python text. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{") if objects else "["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value
