"""Encodes rows as the prompts that a model is given."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_dlm.data.config import PromptConfig
from rl_dlm.data.lengths import fitting
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row
from rl_dlm.rollout.prompts import encode_prompts, reply_header

logger = logging.getLogger(__name__)


class Example(NamedTuple):
    """Holds a row with its encoded prompt."""

    row: Row
    prompt_ids: list[int]


def as_model_prompts(prompts: Sequence[Any], tokenizer: Any, chat: bool | None) -> list[Any]:
    """Wraps plain prompts as user messages, if `chat` asks for that. By default, those that are rendered stay."""
    has_template = getattr(tokenizer, "chat_template", None) is not None
    if not (has_template if chat is None else chat):
        return list(prompts)
    wrapped = [isinstance(prompt, str) and bool(prompt) for prompt in prompts]
    header = reply_header(tokenizer) if has_template and any(wrapped) else None
    rendered = [
        plain and header is not None and header in prompt for plain, prompt in zip(wrapped, prompts, strict=True)
    ]
    if any(rendered):
        outcome = "data.chat=true wraps them a second time" if chat else "they are not wrapped again"
        logger.warning(
            "%d prompts already hold the chat template, and %s. data.chat=false takes every prompt as it stands.",
            sum(rendered),
            outcome,
        )
    return [
        [{"role": "user", "content": prompt}] if plain and (chat or not done) else prompt
        for prompt, plain, done in zip(prompts, wrapped, rendered, strict=True)
    ]


def reference_text(row: Row) -> str | None:
    completion = row.get("completion")
    if isinstance(completion, list):  # a chat's reply
        return "".join(message["content"] for message in completion)
    return None if completion is None else str(completion)


def encode_rows(rows: Sequence[Row], tokenizer: Any, config: PromptConfig) -> list[Example]:
    for number, row in enumerate(rows, 1):
        if row.get("prompt") is None:
            raise UserError(f"Row {number} has no `prompt`. Its columns are: {', '.join(row)}.")
    prompts = as_model_prompts([row["prompt"] for row in rows], tokenizer, config.chat)
    examples = list(map(Example, rows, encode_prompts(tokenizer, prompts)))
    lengths = [len(example.prompt_ids) for example in examples]
    return [examples[index] for index in fitting(lengths, config.max_prompt_tokens, config.overlong)]
