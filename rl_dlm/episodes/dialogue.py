"""Samples episodes of several turns, answering each with its tools' results or with `respond`.

Each turn is a rollout whose prompt is all the ids before it, so no view of it can hold a later message.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_dlm.data.chats import CHAT_COLUMNS, Chat, as_chat, for_template, text_of
from rl_dlm.data.config import DataConfig
from rl_dlm.episodes.appending import Appender
from rl_dlm.episodes.calling import Failed, call_all, with_columns
from rl_dlm.episodes.episode import CALLS, FAILURES, Episode, Group
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.sampling import Episodes, EpisodeSource
from rl_dlm.episodes.tool_calls import CallParser
from rl_dlm.episodes.toolbox import Toolbox
from rl_dlm.errors import UserError, excerpt, suggest
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row, is_chat
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request, Sampler
from rl_dlm.user_functions import name_of

MALFORMED, MAX_TURNS, MAX_TOKENS = "tools/malformed_frequency", "max_turns_share", "max_tokens_share"
LONGEST_TOKEN = 200  # characters, so that a huge result is refused without being encoded


def _from_first_turn(row: Row) -> Row:
    """Splits a whole chat before the model's first turn, and not its last, since the chat records an episode."""
    prompt, completion = row.get("prompt"), row.get("completion")
    if not (is_chat(prompt) and completion and any(map(row.get, CHAT_COLUMNS))):
        return row
    roles = [message["role"] for message in as_chat(prompt)]
    first = next((at for at, role in enumerate(roles) if role == "assistant" and "user" in roles[:at]), None)
    if first is None or roles[-1] == "assistant":
        return row
    last = completion if is_chat(completion) else [{"role": "assistant", "content": completion}]
    return row | {"prompt": row["prompt"][:first], "completion": [*row["prompt"][first:], *last]}


class Dialogue(EpisodeSource):
    """Begins episodes that go on for as long as the model is answered."""

    appender: Appender

    def __init__(self, model: DiffusionLM, config: DataConfig, toolbox: Toolbox) -> None:
        super().__init__(model, config)
        self.toolbox, self.prompts.tools = toolbox, toolbox.schemas_for
        self.appender = Appender(self.prompts.template, model.spec.stop_ids)
        self.parser = CallParser(self.appender) if any(toolbox.schemas.values()) else None

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        return super().examples(list(map(_from_first_turn, rows)))

    def observe(self, row: Row, ids: list[int], observation: Any) -> tuple[Row, list[int]]:
        """Joins what an environment's `reset` returned to the end of a prompt, as text. Returns the row and its ids."""
        if not isinstance(text := text_of(observation), str):
            raise UserError(f"it returned {excerpt(observation)}, where it must return a text or None")
        if is_chat(self.prompts.wrapped(row["prompt"])):
            ids = self.appender.inside(lambda marked: self.prompts.rendered(_extended(row, marked)), text)
            return _extended(row, text), ids
        ids = ids + self.appender.inside(str, text)
        return (_extended(row, text) if isinstance(row["prompt"], str) else row | {"prompt": ids}), ids

    def begin(self, examples: Mapping[Key, Example], count: int) -> Episodes:
        return _Conversations(examples, count, self)


@dataclass
class _Answer:
    """Holds a turn that has just ended, and the messages that follow it so far."""

    episode: Episode
    request: Request
    rollout: Rollout
    messages: Chat

    @property
    def chat(self) -> Chat:
        assert self.episode.messages is not None
        return self.episode.messages

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call["function"] for call in self.chat[-1].get("tool_calls", ())]


def _extended(row: Row, text: str) -> Row:
    if not is_chat(prompt := row["prompt"]):
        return row | {"prompt": prompt + text}
    return row | {"prompt": [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + text}]}


def _result_of(tools: Mapping[str, Any], name: str, arguments: Mapping[str, Any]) -> Any:
    if name not in tools:
        raise LookupError(f"there is no tool {name!r}.{suggest(name, tools)}")
    return tools[name](**copy.deepcopy(dict(arguments)))


def _as_messages(value: Any) -> Chat:
    if not isinstance(value, list | tuple):
        example = '[{"role": "user", "content": "text"}]'
        raise UserError(f"it returned {excerpt(value)}, where it must return None or messages, as {example}")
    messages = for_template(value)
    if any(message["role"] == "assistant" for message in messages):
        raise UserError("it returned an assistant's message, and only the model writes those. Return only the new ones")
    return messages


class _Conversations(Episodes):
    """Holds a batch of episodes between their turns."""

    def __init__(self, examples: Mapping[Key, Example], count: int, dialogue: Dialogue) -> None:
        super().__init__(examples, count)
        self.dialogue, self.toolbox, self.config = dialogue, dialogue.toolbox, dialogue.toolbox.config
        self.failure: UserError | None = None
        self.follow = self._follow
        counted = [MAX_TURNS, MAX_TOKENS, *([CALLS, FAILURES, MALFORMED] if dialogue.parser else [])]
        for episode in self.episodes.values():
            episode.messages, episode.counts = [], dict.fromkeys(counted, 0)
        if self.config.environments:
            self._reset_environments()

    def _reset_environments(self) -> None:
        episodes, resets = list(self.episodes.values()), []
        for episode, environment in zip(episodes, self.toolbox.environments([e.row for e in episodes]), strict=True):
            episode.environment, row = environment, copy.deepcopy(episode.row)
            if isinstance(self.config.environment, dict):
                del row["environment"]
            resets.append(with_columns(environment.reset, row))
        for (name, episode), observation in zip(self.episodes.items(), call_all(resets, self.config), strict=True):
            try:
                if isinstance(observation, Failed):
                    raise UserError(str(observation))
                if observation is not None:
                    episode.row, self.prompts[name] = self.dialogue.observe(
                        episode.row, self.prompts[name], observation
                    )
                if (length := len(self.prompts[name])) > self.dialogue.config.max_prompt_tokens:
                    raise UserError(f"its prompt has {length:,} tokens. Shorten it, or raise data.max_prompt_tokens")
            except UserError as error:
                raise _stop(f"{type(episode.environment).__name__}.reset", error, episode) from None

    def requests(self, sampler: Sampler) -> list[Request]:
        try:
            return [sampler.request(ids, *name, limit=self.config.max_tokens) for name, ids in self.prompts.items()]
        except UserError as error:  # an environment has made a prompt too long
            self.failure = error
            return []

    def _follow(
        self, sampler: Sampler, requests: Sequence[Request], rollouts: Sequence[Rollout]
    ) -> list[Request | None]:
        """Answers these turns. A failure is kept for `groups`, since other ranks may wait for this one's passes."""
        answers = [
            _Answer(self.episodes[r.episode], r, rollout, []) for r, rollout in zip(requests, rollouts, strict=True)
        ]
        try:
            going = [answer for answer in answers if not self.failure and self._read(answer)]
            self._call_tools([answer for answer in going if answer.calls])
            self._respond([answer for answer in going if not answer.calls])
            return [self._next(answer, sampler) if answer.messages else None for answer in answers]
        except UserError as error:
            self.failure = error
            return [None] * len(answers)

    def groups(self, turns: Sequence[Sequence[Rollout]]) -> list[Group]:
        if self.failure:
            raise self.failure
        return super().groups(turns)

    def _read(self, answer: _Answer) -> bool:
        """Adds the model's turn to its episode's messages, and tells whether it is to be answered."""
        episode, rollout, parser = answer.episode, answer.rollout, self.dialogue.parser
        answer.chat.append({"role": "assistant", "content": rollout.text})
        if parser and (schemas := self.toolbox.schemas_for(episode.row)):
            if (parsed := parser.parse(rollout.prompt_ids, rollout.completion_ids, schemas)) is None:
                episode.counts[MALFORMED] += 1
            else:
                answer.chat[-1] = parsed
        if not (answer.calls or self.toolbox.respond):
            return False
        episode.counts[MAX_TURNS] = int(answer.request.turn + 1 == self.config.max_turns)
        return not episode.counts[MAX_TURNS]

    def _call_tools(self, answers: Sequence[_Answer]) -> None:
        """Makes each turn's calls in order, since one may depend on the last, and different episodes' together."""
        for index in range(max((len(answer.calls) for answer in answers), default=0)):
            due = [(answer, answer.calls[index]) for answer in answers if index < len(answer.calls)]
            tools = (self.toolbox.tools(answer.episode.environment) for answer, _ in due)
            calls = [partial(_result_of, own, **call) for own, (_, call) in zip(tools, due, strict=True)]
            for (answer, call), result in zip(due, call_all(calls, self.config), strict=True):
                counts, content = answer.episode.counts, self._as_text(result)
                counts[CALLS] += 1
                if isinstance(content, Failed):
                    counts[FAILURES] += 1
                    if content.hung:
                        self.toolbox.discard(answer.episode.environment)
                    content = str({"error": content.reason})
                answer.messages.append({"role": "tool", "name": call["name"], "content": content})

    def _as_text(self, result: Any) -> str | Failed:
        if isinstance(result, Failed):
            return result
        limit = self.config.max_result_tokens
        try:
            has_parts = is_chat(result) and all(part.get("type") == "text" for part in result)
            text = text_of(list(result)) if has_parts else str(result)
        except Exception as error:
            return Failed(f"its result cannot be written as text: {type(error).__name__}")
        if len(text) > limit * LONGEST_TOKEN or len(self.dialogue.appender.inside(str, text)) > limit:
            return Failed(f"its result is longer than the limit of {limit} tokens")
        return text

    def _respond(self, answers: Sequence[_Answer]) -> None:
        if (respond := self.toolbox.respond) is None:
            return
        chats = [[*self.dialogue.prompts.as_chat(answer.episode.row), *answer.chat] for answer in answers]
        calls = [
            with_columns(respond, copy.deepcopy(answer.episode.row), copy.deepcopy(chat))
            for answer, chat in zip(answers, chats, strict=True)
        ]
        for answer, result in zip(answers, call_all(calls, self.config), strict=True):
            try:
                if isinstance(result, Failed):
                    raise UserError(str(result))
                answer.messages += [] if result is None or result in ([], ()) else _as_messages(result)
            except UserError as error:
                raise _stop(f"turns.respond ({name_of(respond)})", error, answer.episode) from None

    def _next(self, answer: _Answer, sampler: Sampler) -> Request | None:
        """Appends the answer to the ids. If that leaves no room for a turn, the episode ends without it."""
        episode, request, appender = answer.episode, answer.request, self.dialogue.appender
        if sum(len(message["content"]) for message in answer.messages) > sampler.model.max_positions * LONGEST_TOKEN:
            episode.counts[MAX_TOKENS] = 1
            return None
        try:
            following = appender.after(answer.chat[-1], answer.messages, self.dialogue.prompts.variables(episode.row))
        except UserError as error:
            raise _stop("The answer to a turn", error, episode) from None
        prompt = appender.joined(answer.rollout.prompt_ids + answer.rollout.completion_ids, following)
        room = sampler.room_after(len(prompt))
        if self.config.max_tokens:
            room = min(room, self.config.max_tokens - len(prompt) + len(self.prompts[request.episode]))
        if room <= 0:
            episode.counts[MAX_TOKENS] = 1
            return None
        answer.chat.extend(answer.messages)
        return sampler.request(prompt, request.key, request.sample, request.turn + 1, room)


def _stop(culprit: str, cause: UserError, episode: Episode) -> UserError:
    return UserError(f"{culprit} failed: {str(cause).removesuffix('.')}. The row: {excerpt(dict(episode.row), 400)}")


def episode_source(model: DiffusionLM, config: DataConfig, toolbox: Toolbox | None) -> EpisodeSource:
    """Builds what begins the episodes of a recipe, whose `turns` section, if it has one, has been loaded."""
    return EpisodeSource(model, config) if toolbox is None else Dialogue(model, config, toolbox)
