"""Reads the tool calls in a model's turn, with the tokenizer's parser."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rl_dlm.data.chats import Message
from rl_dlm.episodes.appending import Appender, NoStopToken
from rl_dlm.episodes.toolbox import Schema
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import check_contents

_USE_RESPOND = "Use turns.respond, which reads the model's text as it is and works with any template."
_ARGUMENT = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
_SCHEMA = {"type": "function", "function": {"name": "probe", "description": "Tries a call.", "parameters": _ARGUMENT}}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"text": "a text"}}}


def _response_templates(tokenizer: Any, header: str) -> Iterator[dict[str, Any]]:
    """Yields the tokenizer's rules for parsing. If it has none: TRL's for its chat template, Qwen's and Gemma's."""
    if own := getattr(tokenizer, "response_template", None):
        yield own
        return
    from trl.chat_template_utils import add_response_schema, gemma4_template

    with suppress(ValueError):
        yield add_response_schema(copy.copy(tokenizer)).response_template  # a checkpoint keeps the tokenizer as it came
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    yield {"start_anchor": header, "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    yield gemma4_template


def _checked(call: Any) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments", {})
    if not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise ValueError("a call is a name and its arguments")
    check_contents([name, arguments], ascii([name, arguments]))
    return {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


class CallParser:
    """Parses turns. It refuses a template that cannot render tools, or whose own calls cannot be read back."""

    def __init__(self, appender: Appender) -> None:
        template, self._tokenizer, self._stop_ids = appender.template, appender.template.tokenizer, appender.stop_ids
        asked, reply = (
            [{"role": "user", "content": "Call it."}],
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        )
        try:
            prompt, text = template.turn(asked, reply, {"tools": [_SCHEMA]})
            appender.after(reply, [{"role": "tool", "name": "probe", "content": "Done."}], {"tools": [_SCHEMA]})
        except NoStopToken:
            raise
        except UserError as error:
            cause = str(error).partition(". ")[0]
            raise UserError(f"This model's chat template cannot render tools. {cause}. {_USE_RESPOND}") from None
        prompt_ids, ids = (self._tokenizer.encode(each, add_special_tokens=False) for each in (prompt, text))
        end = next((index + 1 for index, token in enumerate(ids) if token in self._stop_ids), len(ids))
        for rules in _response_templates(self._tokenizer, template.layout.header):
            self._rules = rules
            if (self.parse(prompt_ids, ids[:end], [_SCHEMA]) or {}).get("tool_calls") == [_CALL]:
                return
        raise UserError(
            f"The tokenizer cannot parse the calls that its chat template writes. Give its tokenizer_config.json "
            f"a `response_template`. Or else: {_USE_RESPOND}"
        )

    def parse(self, prompt_ids: list[int], ids: list[int], schemas: Sequence[Schema]) -> Message | None:
        """Returns the turn as a message, which has `tool_calls` only if it makes any. None if one is malformed."""
        # Rules may not know this stop token, and would take it for text. But in some it closes a call.
        for tried in [ids[:-1], ids] if ids[-1] in self._stop_ids else [ids]:
            with suppress(Exception):  # each kind of content has a parser of its own
                parsed = (
                    self._tokenizer.parse_response(tried, self._rules, prefix=prompt_ids, tools=schemas)
                    if tried
                    else {}
                )
                calls = list(map(_checked, parsed.pop("tool_calls", None) or ()))
                message = parsed | {"role": "assistant", "content": parsed.get("content") or ""}
                return message | {"tool_calls": calls} if calls else message
        return None
