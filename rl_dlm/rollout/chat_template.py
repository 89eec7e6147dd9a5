"""Renders prompts and replies with a tokenizer's chat template, and refuses what the template would leave out."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from rl_dlm.data.chats import REASONING_FIELDS, Chat, Message, for_template, is_plain
from rl_dlm.errors import UserError, excerpt

Variables = Mapping[str, Any]
"""What a template reads besides the messages, such as `tools` and `enable_thinking`."""

# Texts that no template changes or holds, which show where it puts a message.
_QUESTION, _ANSWER, _MARK = "QzQuestion", "ZqAnswer", "QzMark{}Q"
_PROBE = [{"role": "user", "content": _QUESTION}]
_TAG = re.compile(r"<\|?(\w+)>")
_RENDER_YOURSELF = "or give prompts and completions as rendered texts, with data.chat=false."


class Layout(NamedTuple):
    """Holds what a template writes around the model's turn."""

    header: str
    """From the end of the last message to the start of the reply."""
    opening: str
    """What only the generation prompt has after the header, such as `<think>`."""
    ending: str
    """What follows the reply's text."""


def _before_own_tag(prompt: str, layout: Layout, text: str) -> str:
    """Cuts a tag off the generation prompt if the text opens with the same one, so that it is written once."""
    tag = _TAG.match(text.lstrip())
    return prompt[: prompt.rindex(tag[0])] if tag and tag[0] in layout.header + layout.opening else prompt


def _renamed(entry: dict[str, Any], mark: str) -> dict[str, Any]:
    if isinstance(entry.get("function"), dict):
        return entry | {"function": _renamed(entry["function"], mark)}
    return entry | {"name": mark}


def _is_described(tool: dict[str, Any], text: str) -> bool:
    function = tool.get("function") or tool
    return all(str(function.get(key)) in text for key in ("name", "description"))


@dataclass
class ChatTemplate:
    """A tokenizer's chat template, with the variables that every chat gets unless it has its own."""

    tokenizer: Any
    variables: Variables = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)

    @property
    def exists(self) -> bool:
        return getattr(self.tokenizer, "chat_template", None) is not None

    def prompt(self, chat: Any, variables: Variables | None = None) -> str:
        """Renders a chat with the generation prompt. A closing assistant message is a prefill, whose text follows."""
        chat, variables = for_template(chat), {**self.variables, **(variables or {})}
        if chat[-1]["role"] != "assistant":
            self._check(chat, variables)
            return self._render(chat, variables, add_generation_prompt=True)
        if not is_plain(prefill := chat.pop()) or not chat:
            raise UserError(f"A prefill is a text after a question, and {excerpt(prefill)} is not. Take it off.")
        self._check(chat, variables)
        prompt, text = self._render(chat, variables, add_generation_prompt=True), prefill["content"]
        return _before_own_tag(prompt, self._layout(chat, variables), text) + text

    def turn(self, context: Chat, reply: Message, variables: Variables) -> tuple[str, str]:
        """Renders the prompt of one assistant message, and the message with the template's ending.

        The message is rendered as the chat's last, since a template may rewrite earlier turns, as Qwen3's does.
        """
        variables = {**self.variables, **variables}
        self._check([*context, reply], variables, ends_in_target=True)
        prompt = self._render(context, variables, add_generation_prompt=True)
        if (whole := self._render([*context, reply], variables)).startswith(prompt):
            text = whole[len(prompt) :]
        else:
            prompt, text = self._after_opening(prompt, context, reply, variables)
        # Some templates act on a text's own tags, as by deleting its reasoning.
        written = "".join(text.split())
        if lost := [part for part in re.split("<[^<>]*>", reply["content"]) if "".join(part.split()) not in written]:
            raise UserError(
                f"The chat template leaves {excerpt(lost[0])} out of a reply. Remove it, {_RENDER_YOURSELF}"
            )
        return prompt, text

    def after_reply(self, reply: Message, messages: Chat, variables: Variables) -> str:
        """Renders what follows a reply's last text, through these messages to the next generation prompt.

        The earlier turns take no part, since a template may rewrite them, and the model has read them as they were.
        """
        calls = [call | {"function": call["function"] | {"arguments": {}}} for call in reply.get("tool_calls", ())]
        stand_in: Message = {"role": "assistant", "content": "" if calls else _ANSWER}
        if calls:
            calls[-1]["function"]["arguments"], stand_in["tool_calls"] = {"text": _ANSWER}, calls
        chat, variables = [*_PROBE, stand_in, *messages], {**self.variables, **variables}
        self._check(chat, variables)
        return self._render(chat, variables, add_generation_prompt=True).partition(_ANSWER)[2]

    def _after_opening(self, prompt: str, context: Chat, reply: Message, variables: Variables) -> tuple[str, str]:
        """Joins a generation prompt that opens the reply, as with `<think>`, to a reply that is rendered otherwise."""
        layout = self._layout(context, variables)
        after = self._after(context, [reply], variables)
        if not after.startswith(layout.header):
            raise UserError(
                f"The generation prompt ends in {excerpt(layout.header)}, but the chat template renders the reply as "
                f"{excerpt(after)}. Set chat_template_kwargs to suit the reply, {_RENDER_YOURSELF}"
            )
        text, tag = after.removeprefix(layout.header), _TAG.search(layout.opening)
        if tag and not re.search(rf"</{tag[1]}>|<{tag[1]}\|>", layout.opening + text):
            return prompt.removesuffix(layout.opening), text  # the model would learn to answer inside its reasoning
        return _before_own_tag(prompt, layout, text), text

    @cached_property
    def layout(self) -> Layout:
        """The layout after a single question. It is empty if there is no template, or it refuses such a chat."""
        with suppress(UserError):
            return self._layout(_PROBE, {})
        return Layout("", "", "")

    @cached_property
    def renders_replies(self) -> bool:
        """Whether the template has a place for assistant messages. Some only format a question."""
        with suppress(UserError):
            return _ANSWER in self._render([*_PROBE, {"role": "assistant", "content": _ANSWER}], {})
        return True

    @cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        """The tokenizer's added tokens that the template writes around a question."""
        text = self._render(_PROBE, {}, add_generation_prompt=True) if self.layout.header else ""
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values()) if text else ()
        return tuple(token for token in added if token.strip() and token in text)

    def has_header(self, text: str) -> bool:
        return bool(header := self.layout.header.strip()) and header in text

    def signs_in(self, text: str) -> int:
        """Counts the two signs that a text is rendered: it starts with a token of the template, and has its header."""
        is_distinct = any(token in self.layout.header for token in self._added_tokens)  # `A:` occurs in ordinary text
        return text.lstrip().startswith(self._added_tokens) + self.has_header(text) if is_distinct else 0

    def _layout(self, context: Chat, variables: Variables) -> Layout:
        asked = self._after(context, [], variables)
        answered, _, ending = self._after(context, [{"role": "assistant", "content": _ANSWER}], variables).partition(
            _ANSWER
        )
        shared = commonprefix([asked, answered])  # noqa: RUF071 (these are no paths)
        header = re.sub("<[^<>]*$", "", shared)  # two different tags start alike
        return Layout(header, asked[len(header) :], ending)

    def _after(self, context: Chat, replies: Chat, variables: Variables) -> str:
        """Renders what follows the context's last text: the replies, or else the generation prompt."""
        marked = [*context[:-1], context[-1] | {"content": _QUESTION}, *replies]
        return self._render(marked, variables, add_generation_prompt=not replies).rpartition(_QUESTION)[2]

    def _render(self, chat: Chat, variables: Variables, add_generation_prompt: bool = False) -> str:
        if not self.exists:
            raise UserError("A prompt is a chat, but the model's tokenizer has no chat template. Use plain prompts.")
        try:
            return self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise UserError(f"The model's chat template refuses {excerpt(chat)}: {excerpt(str(error), 300)}") from None

    def _check(self, chat: Chat, variables: Variables, ends_in_target: bool = False) -> None:
        """Refuses a chat that is rendered already, or of which the template would leave out a part.

        Each part gets a mark that must show in the rendering. Earlier turns' reasoning need not: templates drop it on
        purpose. One chat of each shape is tried.
        """
        parts: dict[str, str] = {}

        def mark(part: str) -> str:
            parts[text := _MARK.format(len(parts))] = part
            return text

        marked = []
        for message in chat:
            role, changes = message["role"], dict[str, Any]()
            if role in ("system", "user") and self.signs_in(message["content"]):
                raise UserError(
                    f"A {role} message holds the chat template already: {excerpt(message['content'])}. Give only its "
                    "text, or give the whole as a plain prompt, with no data.system."
                )
            if message["content"].strip():
                changes["content"] = mark(f"the text of a message from {role!r}")
            if calls := message.get("tool_calls"):
                changes["tool_calls"] = [_renamed(call, mark("`tool_calls`")) for call in calls]
            if ends_in_target and message is chat[-1] and (keys := list(filter(message.get, REASONING_FIELDS))):
                changes |= dict.fromkeys(keys, mark(f"a reply's `{keys[0]}`"))
            marked.append(message | changes)
        system = "".join(message["content"] for message in chat if message["role"] == "system")
        tools = variables.get("tools") or []
        # A data set may spell its tools out in the system message, for a template that has no place for them.
        if not all(_is_described(tool, system) for tool in tools):
            variables = {**variables, "tools": [_renamed(tools[0], mark("`tools`"))]}
        others = {key: value for key, value in variables.items() if key != "tools"}
        shape = repr(([message["role"] for message in chat], list(parts.values()), others))
        if shape not in self._checked:
            text = self._render(marked, variables, add_generation_prompt=not ends_in_target)
            if lost := [part for each, part in parts.items() if each not in text]:
                raise UserError(f"The model's chat template leaves out {lost[0]}. Remove that, {_RENDER_YOURSELF}")
            self._checked.add(shape)
