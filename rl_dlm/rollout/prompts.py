"""Encodes strings, chats and ids as the ids that a model is given."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError

from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import is_chat

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
BATCH = 1024


def render_chat(tokenizer: Any, chat: Sequence[Mapping[str, str]]) -> str:
    """Renders a chat up to where the reply goes on: after a new turn's header, or inside a last assistant message."""
    if tokenizer.chat_template is None:
        raise UserError("A prompt is a chat, but the model's tokenizer has no chat template. Use plain prompts.")
    prefilled = chat[-1].get("role") == "assistant"
    try:
        return tokenizer.apply_chat_template(
            list(chat), tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
        )
    except (TemplateError, ValueError) as error:
        raise UserError(f"The model's chat template refuses the prompt {list(chat)!r:.200}: {error!s:.300}") from None


def reply_header(tokenizer: Any) -> str | None:
    """Returns what the chat template puts between a question and its reply, if a special token is part of that."""
    header = render_chat(tokenizer, [{"role": "user", "content": "\0"}]).rpartition("\0")[2].strip()
    return header if any(token.content in header for token in tokenizer.added_tokens_decoder.values()) else None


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
    texts: list[Any] = [prompt for prompt in prompts if isinstance(prompt, str)]
    chats: list[Any] = list(filter(is_chat, prompts))
    if tokenizer is None and (texts or chats):
        raise UserError("This model has no tokenizer. Give prompts as lists of ids.")
    of_texts = map(partial(_open_ended, tokenizer), texts, _tokenised(tokenizer, texts, True))
    of_chats = _tokenised(tokenizer, [render_chat(tokenizer, chat) for chat in chats], False)
    encoded = [
        next(of_texts) if isinstance(each, str) else next(of_chats) if is_chat(each) else list(map(int, each))  # type: ignore[arg-type]
        for each in prompts
    ]
    if not all(encoded):
        raise UserError("A prompt has no tokens. Give at least one, or the empty string.")
    return encoded
