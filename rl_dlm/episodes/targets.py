"""Lays out what a row says that the model should write: a response for each of the model's turns."""

import re
from collections.abc import Iterator

from rl_dlm.data.chats import Chat, for_template
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.errors import UserError, excerpt
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.references import reference_response
from rl_dlm.rewards.cells import is_chat
from rl_dlm.rollout.prompts import encode_continuation
from rl_dlm.rollout.sampler import Sampler


class Targets:
    """Renders a reply with the chat template if its prompt is, and takes it as it stands otherwise."""

    def __init__(self, sampler: Sampler, source: EpisodeSource) -> None:
        self.sampler, self.tokenizer = sampler, sampler.model.tokenizer
        self.prompts, self.appender = source.prompts, source.appender
        stops = filter(None, (self.tokenizer.decode([token]) for token in sampler.spec.stop_ids))
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")

    def responses(self, example: Example, column: str) -> list[Response] | None:
        """Returns a response for each assistant message of the column, or None if one is too long."""
        try:
            responses = [self._response(*turn) for turn in self._turns(example, column)]
        except UserError as error:
            raise UserError(f"The `{column}` of the prompt {excerpt(example.row['prompt'], 80)}: {error}") from None
        fitting = [response for response in responses if response is not None]
        return fitting if len(fitting) == len(responses) else None

    def _response(self, prompt: list[int], reply: str | list[int]) -> Response | None:
        config = self.prompts.config
        if len(prompt) <= config.max_prompt_tokens:
            return reference_response(self.sampler, prompt, reply)
        if config.overlong == "refuse":
            raise UserError(
                f"A later turn's prompt has {len(prompt):,} tokens. "
                "Raise data.max_prompt_tokens, or set data.overlong=drop."
            )
        return None

    def _turns(self, example: Example, column: str) -> Iterator[tuple[list[int], str | list[int]]]:
        """Yields each turn's prompt and reply. The prompt holds all that came before, such as a tool's results."""
        row, template = example.row, self.prompts.template
        if (target := row.get(column)) is None:
            return
        prompt = self.prompts.wrapped(row["prompt"])
        if self.appender and is_chat(target) and self.prompts.variables(row) is None:
            yield from self._plain_turns(example.prompt_ids, for_template(target))
            return
        if (
            not is_chat(prompt)
            or (chat := for_template(prompt))[-1]["role"] == "assistant"
            or not template.renders_replies
        ):
            if is_chat(target):
                raise UserError(
                    "It has reasoning, tool calls or several turns, which only a chat template can render. "
                    "Give it as a text, or give a chat as the prompt, with no prefill."
                )
            yield example.prompt_ids, str(target)
            return
        variables, ids, last = self.prompts.variables(row) or {}, list[int](), 0
        for message in for_template(target if is_chat(target) else [{"role": "assistant", "content": str(target)}]):
            if message["role"] == "assistant":
                context = self.appender.as_text(chat) if self.appender and ids else chat
                rendered, reply = template.turn(context, message, variables)
                prompt, response = encode_continuation(self.tokenizer, rendered, self._through_stop(reply))
                if self.appender and ids:  # as the episodes of `turns` have it, whose earlier ids never change
                    prompt = self.appender.joined(ids, self.appender.after(chat[last], chat[last + 1 :], variables))
                yield prompt, response
                ids, last = prompt + response, len(chat)
            chat = [*chat, message]

    def _plain_turns(self, ids: list[int], messages: Chat) -> Iterator[tuple[list[int], str | list[int]]]:
        """Yields the turns of an episode that no template renders. Each ends in a stop token."""
        assert self.appender is not None
        for message in messages:
            if message["role"] == "assistant":
                new = [
                    *self.tokenizer.encode(message["content"], add_special_tokens=False),
                    self.sampler.spec.stop_ids[0],
                ]
                yield ids, new
            else:
                new = self.appender.inside(str, message["content"])
            ids = ids + new

    def _through_stop(self, reply: str) -> str:
        """Cuts a rendered reply after its stop token, or before the template's ending if that has none."""
        text = reply.removesuffix(self.prompts.template.layout.ending)
        if (stop := self._stop.search(reply)) is None:
            return text
        if self._stop.sub("", text[stop.end() :]).strip():
            raise UserError(f"It goes on after the stop token {stop[0]}. Remove that, or split it into messages.")
        return reply[: stop.end()]
