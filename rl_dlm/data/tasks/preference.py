"""The `preference` task: pairs of a chosen and a rejected reply, in any of TRL's layouts."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from rl_dlm.data.cells import required_cell
from rl_dlm.data.chats import Chat, as_chat, as_target, holds_messages
from rl_dlm.data.rows import is_blank
from rl_dlm.data.tasks.base import Task, UngradableRow
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row


def _common_start(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [each for each, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _of_texts(prompt: Any, chosen: str, rejected: str) -> tuple[Any, str, str]:
    if not is_blank(prompt):
        return prompt, chosen, rejected
    # The replies begin at the space before the first word that differs. Some scripts have no spaces.
    shared = re.match(r".*\S(?=\s)|\S*", "".join(_common_start(f"{chosen} ", f"{rejected} ")), re.DOTALL)
    if not (shared and shared[0]):
        raise UserError("there is no `prompt`, and `chosen` and `rejected` have no common start to serve as one.")
    return shared[0], chosen[shared.end() :], rejected[shared.end() :]


def _of_chats(prompt: Any, chosen: Chat, rejected: Chat) -> tuple[Any, str | Chat, str | Chat]:
    shared = _common_start(chosen[:-1], rejected[:-1])
    while shared and shared[-1]["role"] == "assistant":  # it would read as a prefill
        shared.pop()
    chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise UngradableRow("`chosen` and `rejected` must be the same chat up to an assistant message.")
    if holds_messages(prompt):
        given = as_chat(prompt)
        shared = shared if shared[: len(given)] == given else given + shared
    elif not shared and is_blank(prompt):
        raise UserError("there is no `prompt`, and `chosen` and `rejected` hold no user message to serve as one.")
    return shared or [{"role": "user", "content": str(prompt)}], as_target(chosen), as_target(rejected)


class Preference(Task):
    def read(self, row: Row) -> Row:
        if any(name in row and is_blank(row[name]) for name in ("chosen", "rejected")):
            raise UngradableRow("`chosen` or `rejected` is empty.")
        prompt, cells = row.get("prompt"), (required_cell(row, "chosen"), required_cell(row, "rejected"))
        if holds_messages(cells[0]) != holds_messages(cells[1]):
            raise UserError("one of `chosen` and `rejected` is a chat, and the other is text. Write both in one way.")
        read = (
            _of_chats(prompt, *map(as_chat, cells)) if holds_messages(cells[0]) else _of_texts(prompt, *map(str, cells))
        )
        if read[1] == read[2]:
            raise UngradableRow("`chosen` and `rejected` are the same.")
        return row | dict(zip(("prompt", "chosen", "rejected"), read, strict=True))
