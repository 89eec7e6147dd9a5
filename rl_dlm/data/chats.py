"""Reads chats in their usual layouts as messages with a role, a text, and any reasoning and tool calls."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row, is_chat, parse_cell

Message = dict[str, Any]
Chat = list[Message]

CHAT_COLUMNS = ("messages", "conversations")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_REPLY_FIELDS = (*REASONING_FIELDS, "tool_calls", "function_call")
"""What an assistant may write besides `content`, or in its place."""

_CHAT_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{\s*["']({"|".join(("role", "content", "from", "value", *_REPLY_FIELDS))})["']"""
)
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model"), "assistant"
)


def holds_messages(value: Any) -> bool:
    """Tells whether a cell is meant as a chat, also if it is malformed or was saved as text."""
    if isinstance(value, str):
        return bool(_CHAT_AS_TEXT.match(value))
    return isinstance(value, list | dict)


def text_of(content: Any) -> Any:
    """Joins a message's content parts. Any other content stays as it is."""
    if not isinstance(content, list):
        return content
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if not isinstance(part.get("text"), str) or not str(part.get("type") or "text").endswith("text"):
            raise UserError(f"a message holds {part!r:.80}, and these models read only text. Remove such rows.")
    return "".join(part["text"] for part in parts)


def is_plain(message: Message) -> bool:
    """Tells whether a message is a text alone, with no reasoning and no tool call."""
    return not any(map(message.get, _REPLY_FIELDS))


def _from_sharegpt(given: Mapping[str, Any]) -> Message:
    speaker = given["from"].lower()
    if speaker == "function_call":
        return {"role": "assistant", "function_call": given.get("value")}
    fields = {key: given[key] for key in (*_REPLY_FIELDS, "name", "tool_call_id") if given.get(key)}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": given.get("value"), **fields}


def _message(given: Any) -> Message | None:
    if not isinstance(given, Mapping):
        return None
    is_sharegpt = given.get("role") is None and isinstance(given.get("from"), str)
    message = _from_sharegpt(given) if is_sharegpt else dict(given)
    if not isinstance(message.get("role"), str):
        return None
    role, content = message["role"].strip().lower(), message.get("content")
    if content is None and not is_plain(message):
        content = ""
    elif role == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False)
    content = text_of(content)
    return message | {"role": role, "content": content} if isinstance(content, str) else None


def as_chat(value: Any) -> Chat:
    """Reads a cell as a list of new messages, each with a `role` in lower case and a text as `content`."""
    given = parse_cell(value)
    messages = list(filter(None, map(_message, given))) if isinstance(given, list | tuple) else []
    if not messages or len(messages) < len(given):
        raise UserError(f'a chat is a list of {{"role": "user", "content": "text"}} messages, not {value!r:.80}.')
    return messages


def as_target(messages: Chat) -> str | Chat:
    """Returns the messages that follow a prompt, or the text alone if they are one assistant message of text."""
    first = messages[0]
    if first["role"] != "assistant":
        raise UserError(f"the reply begins with a {first['role']!r} message. Move that message to the prompt.")
    return first["content"] if len(messages) == 1 and is_plain(first) and not first.get("name") else messages


def objects_in(cell: Any, name: str) -> list[dict[str, Any]]:
    """Reads a cell that holds one object or a list of them, any of which may have been saved as JSON text."""
    parsed = parse_cell(cell, objects=True)
    found = [parse_cell(each, objects=True) for each in (parsed if isinstance(parsed, list) else [parsed])]
    if not all(isinstance(each, dict) for each in found):
        raise UserError(f"`{name}` must hold JSON objects, not {cell!r:.80}. Mend it, or give it another name.")
    return found


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    (function,) = objects_in(call.get("function") or call, "tool_calls")
    if "arguments" in function:  # a template would quote JSON text a second time
        function = function | {"arguments": parse_cell(function["arguments"], objects=True)}
    return call | {"function": function} if call.get("function") else function


def for_template(chat: Any) -> Chat:
    """Returns a chat in the form that templates expect: no null fields, and tool calls as objects."""
    messages = [{key: value for key, value in each.items() if value is not None} for each in as_chat(chat)]
    for message in messages:
        if not message.get("tool_calls") and (functions := message.pop("function_call", None)):
            message["tool_calls"] = [{"type": "function", "function": f} for f in objects_in(functions, "tool_calls")]
        if calls := objects_in(message.pop("tool_calls", None) or [], "tool_calls"):
            message["tool_calls"] = list(map(_tool_call, calls))
    return messages


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def without_arrow_nulls(row: Row, from_arrow: bool) -> Row:
    """Removes the nulls that Arrow puts in a tool or a call for each field of every other one.

    A row that was exported from Arrow is known by the `tool_calls` field of its user messages.
    """
    names = ("prompt", "completion", "chosen", "rejected", *CHAT_COLUMNS)
    chats = {
        name: row[name] for name in names if is_chat(row.get(name)) and all(isinstance(m, dict) for m in row[name])
    }
    if not from_arrow and not any(m.get("role") == "user" and "tool_calls" in m for c in chats.values() for m in c):
        return row

    def cleaned(entry: Row, *keys: str) -> Row:
        return entry | {key: _without_nulls(entry[key]) for key in keys if key in entry}

    chats = {name: [cleaned(each, "tool_calls", "function_call") for each in chat] for name, chat in chats.items()}
    return cleaned(row, "tools") | chats


def column_with_more(row: Row) -> str | None:
    """Returns the name of a chat column that has a message, before its reply, that the row's `prompt` lacks."""
    prompt: Any = row.get("prompt")
    names = [name for name in CHAT_COLUMNS if is_chat(parse_cell(row.get(name)))]
    if not names or not (is_chat(prompt) or (isinstance(prompt, str) and prompt.strip())):
        return None
    text = "\n".join(message["content"] for message in as_chat(prompt)) if holds_messages(prompt) else prompt
    for name in names:
        with suppress(UserError):  # a chat that cannot be read, as one with an image, has more too
            chat = as_chat(row[name])
            asked = chat[:-1] if chat[-1]["role"] == "assistant" else chat
            if all(message["content"].strip() in text for message in asked):
                continue
        return name
    return None
