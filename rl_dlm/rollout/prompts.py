"""Encodes strings, chats and ids as the ids that a model is given."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import is_chat
from rl_dlm.rollout.chat_template import ChatTemplate

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
BATCH = 1024


class Rendered(str):
    """A text that the chat template wrote. It has its special tokens already, so the tokenizer adds none."""


def _open_ended(tokenizer: Any, text: str, ids: list[int]) -> list[int]:
    """Mends what the tokenizer has added to a plain text."""
    if ids and ids[-1] == tokenizer.sep_token_id and not text.endswith(tokenizer.sep_token):
        ids = ids[:-1]  # a masked LM's tokenizer closes the text, but the response has to continue it
    if ids[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(2 * tokenizer.bos_token):
        ids = ids[1:]  # a rendered prompt has its own start token
    if not text:  # unconditional: the text follows a start token alone
        ids = ids or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
    return ids


def _tokenised(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> Iterator[list[int]]:
    for first in range(0, len(texts), BATCH):
        yield from tokenizer(texts[first : first + BATCH], add_special_tokens=add_special_tokens)["input_ids"]


def encode_prompts(tokenizer: Any, prompts: Sequence[Prompt]) -> list[list[int]]:
    """Encodes each string as it stands, and each chat through the tokenizer's template."""
    if isinstance(prompts, str) or any(isinstance(prompt, int | Mapping) for prompt in prompts):
        raise UserError("`prompts` is a single prompt. Put it in a list.")
    if tokenizer is None and any(isinstance(prompt, str) or is_chat(prompt) for prompt in prompts):
        raise UserError("This model has no tokenizer. Give prompts as lists of ids.")
    template = ChatTemplate(tokenizer)
    given: list[Any] = [Rendered(template.prompt(each)) if is_chat(each) else each for each in prompts]
    texts = [each for each in given if isinstance(each, str) and not isinstance(each, Rendered)]
    of_texts = map(partial(_open_ended, tokenizer), texts, _tokenised(tokenizer, texts, True))
    of_chats = _tokenised(tokenizer, [str(each) for each in given if isinstance(each, Rendered)], False)
    encoded = [
        next(of_chats if isinstance(each, Rendered) else of_texts) if isinstance(each, str) else list(map(int, each))
        for each in given
    ]
    if not all(encoded):
        raise UserError("A prompt has no tokens. Give at least one, or the empty string.")
    return encoded


def encode_continuation(tokenizer: Any, rendered: str, text: str) -> tuple[list[int], list[int]]:
    """Encodes a rendered prompt and the text after it. They are encoded as one text, unless a token would span both."""
    prompt, whole = _tokenised(tokenizer, [rendered, rendered + text], False)
    is_split = whole[: len(prompt)] == prompt
    return prompt, whole[len(prompt) :] if is_split else tokenizer.encode(text, add_special_tokens=False)
