"""Reads the cells of a row, as tables and data frames save them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from rl_dlm.errors import UserError

Row = dict[str, Any]

MAX_NESTING = 100
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
            try:
                parsed = parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            check_contents(parsed, value)
            return parsed
    return value


def check_contents(value: Any, spelled: str) -> None:
    """Refuses deep nesting and text that no tokenizer takes. `spelled`, its JSON or repr, clears most values fast."""
    if not _ESCAPED_SURROGATE.search(spelled) and spelled.count("[") + spelled.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if half := _SURROGATE.search("".join(item for item in level if isinstance(item, str))):
            raise UserError(
                f"a text holds {half[0]!r}, which is half of a character such as an emoji. Complete it or remove it."
            )
        nested = [item for item in level if isinstance(item, list | tuple | dict)]
        if not nested:
            return
        level = [part for item in nested for part in ([*item, *item.values()] if isinstance(item, dict) else item)]
    raise UserError(f"lists and objects nest past the limit of {MAX_NESTING} levels. Flatten them.")


def header_advice(row: Row, *names: str) -> str:
    """Returns the fix for missing columns whose names are among a row's cells, or else an empty text."""
    if any(isinstance(value, str) and value.strip().lower() in names for value in row.values()):
        return "This row seems to hold the column names. Remove the title or the header row above it."
    return ""
