"""Builds a row's prompt, as text or a chat, from its columns."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from rl_dlm.data.cells import required_cell
from rl_dlm.data.files import Row, column_name, is_blank
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import parse_cell

Chat = list[dict[str, Any]]

# The first branch skips LaTeX arguments: filling in \boxed{answer} would put the gold in the prompt.
_FIELD = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{(?P<name>\w[\w .-]*)\}")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def template_fields(template: str, columns: Collection[str]) -> set[str]:
    """Returns the columns that a template fills in. Refuses a template that names none, or misspells one."""
    names = {column_name(match["name"]) for match in _FIELD.finditer(template) if match["name"]}
    for name in sorted(names.difference(columns)):
        if close := difflib.get_close_matches(name, columns, 1, cutoff=0.8):
            raise UserError(f"data.template names {{{name}}}, which is no column. Did you mean {{{close[0]}}}?")
    if names.isdisjoint(columns):
        raise UserError(
            "data.template names no column, so every prompt would be the same. "
            f"Use one of {', '.join(f'{{{name}}}' for name in sorted(columns))}, not directly after a \\command."
        )
    return names.intersection(columns)


def with_prompt(row: Row, template: str | None, fields: Collection[str], system: str | None) -> Row:
    """Returns the row with its final `prompt`, and its `completion` as text. `fields` are the template's columns."""
    built_from_columns = template and "prompt" not in fields and not is_chat(row.get("prompt") or row.get("messages"))
    given = "" if built_from_columns else required_cell(row, "prompt", "messages")
    completion = row.get("completion")
    prompt: str | Chat
    if is_chat(given):
        prompt = as_chat(given)
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()["content"]
            completion = completion or reply
        asked = [message for message in prompt if message["role"] == "user"]
        if not asked:
            raise UserError("the chat has no message with the role 'user'.")
        if template:
            asked[-1]["content"] = _fill(template, fields, row | {"prompt": asked[-1]["content"]})
    else:
        prompt = _fill(template, fields, row) if template else str(given)
    row = row | {"prompt": _with_system(prompt, system) if system else prompt}
    if is_blank(completion):
        row.pop("completion", None)
    elif is_chat(completion):
        row["completion"] = "".join(message["content"] for message in as_chat(completion))
    else:
        row["completion"] = str(completion)
    return row


def _with_system(prompt: str | Chat, system: str) -> Chat:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if chat[0]["role"] == "system":
        raise UserError("the chat has its own system message. Remove that one, or data.system.")
    return [{"role": "system", "content": system}, *chat]


def _fill(template: str, fields: Collection[str], row: Row) -> str:
    def value(match: re.Match[str]) -> str:
        name = column_name(match["name"] or "")
        if name not in fields:
            return match[0]
        if name not in row:
            raise UserError(f"no column {name!r}, which data.template uses.")
        return "" if row[name] is None else str(row[name])

    return _FIELD.sub(value, template)


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_CHAT_AS_TEXT.match(value))
    return isinstance(value, list | dict)


def as_chat(value: Any) -> Chat:
    messages = parse_cell(value)
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise UserError(f'a chat is a list of {{"role": "user", "content": "text"}} messages, not {value!r:.80}.')
    return [message | {"role": message["role"].strip().lower()} for message in messages]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
