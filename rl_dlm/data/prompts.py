"""Builds a row's prompt, as text or a chat, from its columns."""

import difflib
import re
from collections.abc import Collection, Sequence
from typing import Any

from rl_dlm.data.cells import required_cell
from rl_dlm.data.chats import CHAT_COLUMNS, Chat, as_chat, as_target, holds_messages
from rl_dlm.data.rows import cell_at, column_name, has_cell, is_blank
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

# The first branch skips LaTeX arguments: filling in \boxed{answer} would put the gold in the prompt.
_FIELD = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{(?P<name>\w[\w .-]*)\}")


def template_fields(template: str, rows: Sequence[Row]) -> set[str]:
    """Returns the columns that a template fills in. Refuses a template that names none, or misspells one."""
    names = {column_name(match["name"]) for match in _FIELD.finditer(template) if match["name"]}
    columns = {"prompt"}.union(*rows)
    nested = {name for row in rows[:100] for name, cell in row.items() if isinstance(cell, dict | list)}
    for path in sorted(name for name in names - columns if name.partition(".")[0] in nested):
        if not any(has_cell(row, path) for row in rows):
            raise UserError(
                f"data.template names {{{path}}}, but the column {path.partition('.')[0]!r} has no such part."
            )
    columns |= {path for path in names if any(has_cell(row, path) for row in rows)}
    for name in sorted(names.difference(columns)):
        if close := difflib.get_close_matches(name, columns, 1, cutoff=0.8):
            raise UserError(f"data.template names {{{name}}}, which is no column. Did you mean {{{close[0]}}}?")
    if names.isdisjoint(columns):
        raise UserError(
            "data.template names no column, so every prompt would be the same. "
            f"Use one of {', '.join(f'{{{name}}}' for name in sorted(columns))}, not directly after a \\command."
        )
    return names.intersection(columns)


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(token) is int for token in prompt)


def with_prompt(
    row: Row, template: str | None, fields: Collection[str], system: str | None, prefill: bool | None
) -> Row:
    """Returns the row with its final `prompt` and `completion`. `fields` are the template's columns."""
    has_chat = holds_messages(next(filter(None, map(row.get, ("prompt", *CHAT_COLUMNS))), None))
    built_from_columns = template and "prompt" not in fields and not has_chat
    given = "" if built_from_columns else required_cell(row, "prompt", *CHAT_COLUMNS)
    completion = _completion(row.get("completion"), given)
    prompt: Any
    if _is_ids(given) and not template and not system:
        prompt = list(given)
    elif holds_messages(given):
        prompt, is_whole_chat = as_chat(given), given in map(row.get, CHAT_COLUMNS)
        if not any(message["role"] == "user" for message in prompt):
            raise UserError("the chat has no message with the role 'user'.")
        if prompt[-1]["role"] == "assistant" and not prefill:
            reply = as_target([prompt.pop()])
            if prefill is None and not (is_whole_chat and completion in (None, reply)):
                raise UserError(
                    "the chat ends with an assistant message. Set data.prefill=true if the model is to continue it, "
                    "or data.prefill=false to take it off, as the `completion` of a row that has none."
                )
            completion = completion or reply
        if template:
            asked = [message for message in prompt if message["role"] == "user"][-1]
            asked["content"] = _fill(template, fields, row | {"prompt": asked["content"]})
        # ShareGPT's layout keeps the system message in a column of its own.
        if is_whole_chat and "system" not in fields and isinstance(own := row.get("system"), str) and own.strip():
            prompt = prompt if prompt[0]["content"] == own else _with_system(prompt, own, "the column `system`")
    else:
        prompt = _fill(template, fields, row) if template else str(given)
    row = row | {"prompt": _with_system(prompt, system, "data.system") if system else prompt, "completion": completion}
    if is_blank(completion):
        del row["completion"]
    return row


def _completion(cell: Any, prompt: Any) -> str | Chat | None:
    """Reads a `completion` as a text or as messages. If it is a whole chat, the prompt's own messages are taken off."""
    if is_blank(cell) or not holds_messages(cell):
        return None if is_blank(cell) else str(cell)
    messages = as_chat(cell)
    if messages[0]["role"] != "assistant" and not _is_ids(prompt):
        asked = as_chat(prompt) if holds_messages(prompt) else [{"role": "user", "content": prompt}]
        said, repeated = ([(each["role"], each["content"]) for each in chat] for chat in (asked, messages[:-1]))
        messages = messages[len(said) :] if repeated[: len(said)] == said else messages
    return as_target(messages)


def _with_system(prompt: str | Chat, system: str, source: str) -> Chat:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if chat[0]["role"] == "system":
        raise UserError(f"the chat has its own system message. Remove that one, or {source}.")
    return [{"role": "system", "content": system}, *chat]


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list) else isinstance(value, int | float)


def _as_text(name: str, value: Any) -> str:
    """Writes a cell for a template. A list of numbers keeps its brackets, and a list of texts has a line each."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, dict | list | bytes) and not _is_numbers(value):
        raise UserError(
            f"data.template uses {{{name}}}, which holds {value!r:.80}, and no text. "
            f"Name a text inside it, as in {{{name}.key}} or {{{name}.0.content}}."
        )
    return "" if value is None else str(value)


def _fill(template: str, fields: Collection[str], row: Row) -> str:
    def value(match: re.Match[str]) -> str:
        name = column_name(match["name"] or "")
        if name not in fields:
            return match[0]
        if not has_cell(row, name):
            raise UserError(f"no column {name!r}, which data.template uses.")
        return _as_text(name, cell_at(row, name))

    return _FIELD.sub(value, template)
