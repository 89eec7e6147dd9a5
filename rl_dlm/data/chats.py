"""Reads chats in their usual layouts as messages with a role and a text."""

import re
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import parse_cell

Chat = list[dict[str, Any]]

_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}


def holds_messages(value: Any) -> bool:
    """Tells whether a cell is meant as a chat, also if it is malformed or was saved as text."""
    if isinstance(value, str):
        return bool(_CHAT_AS_TEXT.match(value))
    return isinstance(value, list | dict)


def text_of(content: Any) -> Any:
    """Joins a message's content parts. Any other content stays as it is."""
    if not isinstance(content, list):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise UserError(f"a message holds {part!r:.80}, and these models read only text. Remove such rows.")
    return "".join(texts)


def _message(given: Any) -> dict[str, Any] | None:
    if not isinstance(given, dict):
        return None
    if given.get("role") is None and isinstance(given.get("from"), str):
        given = {"role": _SHAREGPT_ROLES.get(given["from"].lower(), given["from"]), "content": given.get("value")}
    role, content = given.get("role"), text_of(given.get("content"))
    is_whole = isinstance(role, str) and isinstance(content, str)
    return given | {"role": str(role).strip().lower(), "content": content} if is_whole else None


def as_chat(value: Any) -> Chat:
    given = parse_cell(value)
    messages = list(filter(None, map(_message, given))) if isinstance(given, list) else []
    if not messages or len(messages) < len(given):
        raise UserError(f'a chat is a list of {{"role": "user", "content": "text"}} messages, not {value!r:.80}.')
    return messages
