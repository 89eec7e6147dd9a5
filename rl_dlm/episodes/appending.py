"""Encodes what follows a model's turn, so that it can be appended to the sampled ids."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl_dlm.data.chats import Chat, Message
from rl_dlm.errors import UserError, excerpt
from rl_dlm.rollout.chat_template import ChatTemplate, Variables

# Stands in for a control token that a text spells out, and for itself.
_MARK = "XqText"


class NoStopToken(UserError):
    """The model would go on writing after a call."""


class Appender:
    """Encodes messages as the chat template writes them after a reply. Their texts never become control tokens."""

    def __init__(self, template: ChatTemplate, stop_ids: Sequence[int]) -> None:
        self.template, self.stop_ids, self._tokenizer = template, stop_ids, template.tokenizer
        if self._tokenizer is None:
            raise UserError("`turns` needs a tokenizer, and this model has none. Remove it.")
        added = {token.content for token in self._tokenizer.added_tokens_decoder.values()}
        controls = sorted((token for token in added if len(token.strip()) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, [*controls, _MARK])))

    def after(self, reply: Message, messages: Chat, variables: Variables | None) -> list[int]:
        """Encodes the reply's ending, the messages, and the next turn's header.

        `variables` is None if the prompt went through no chat template. The messages' texts then follow as they are.
        """
        spelt: list[str] = []
        reply, messages = self._marked(reply, spelt), self._marked(messages, spelt)
        if variables is None:
            return self._encoded("".join(message["content"] for message in messages), spelt)
        ids = self._encoded(self.template.after_reply(reply, messages, variables), spelt)
        if not reply.get("tool_calls"):
            return ids
        # Up to the stop token, this is the rest of the call, which the model has written itself.
        start = next((index for index, token in enumerate(ids) if token in self.stop_ids), None)
        if start is None or start == len(ids) - 1:
            written = excerpt(self._tokenizer.decode(ids))
            raise NoStopToken(
                f"A call must end the model's turn, but the chat template goes on with {written}, where no stop token "
                "comes before the result. Add the token that follows the call to model.stop_tokens."
            )
        return ids[start:]

    def joined(self, ids: list[int], following: list[int]) -> list[int]:
        """Appends what `after` gave to a chat's ids. A stop token that ends the one and opens the other counts once."""
        is_repeated = ids[-1] in self.stop_ids and following[:1] == ids[-1:]
        return ids + following[is_repeated:]

    def as_text(self, chat: Chat) -> Chat:
        """Returns the chat with a mark in place of each control token that its texts spell out."""
        return self._marked(chat, [])

    def inside(self, render: Callable[[str], str], text: str) -> list[int]:
        """Encodes what `render` writes around a text."""
        spelt: list[str] = []
        return self._encoded(render(self._marked(text, spelt)), spelt)

    def _marked(self, value: Any, spelt: list[str]) -> Any:
        """Replaces each control token in the value's texts with a mark, which is its index in `spelt`."""

        def mark(match: re.Match[str]) -> str:
            spelt.append(match[0])
            return f"{_MARK}{len(spelt) - 1}q"

        if isinstance(value, Mapping):
            return {self._marked(key, spelt): self._marked(inner, spelt) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(inner, spelt) for inner in value]
        # No tokenizer takes half of a character.
        return self._control.sub(mark, value.encode(errors="replace").decode()) if isinstance(value, str) else value

    def _encoded(self, text: str, spelt: Sequence[str]) -> list[int]:
        """Encodes a text with marks. What a mark stands for is encoded a character at a time."""
        parts = re.split(rf"{_MARK}(\d+)q", text)
        pieces = [each for at, part in enumerate(parts) for each in (spelt[int(part)] if at % 2 else [part])]
        encoded = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids in encoded for token in ids]
