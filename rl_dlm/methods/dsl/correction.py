"""Selective correction: one pass on the tokens as they stand, and the likeliest token at each position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.references import reference_response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.dsl.config import SdeConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.sampler import Sampler


class Change(NamedTuple):
    start: int
    """The offset in the original text, in characters."""
    end: int
    old: str
    new: str


def ordinary_ids(model: DiffusionLM) -> np.ndarray:
    """Returns the ids that a text can hold: all but the special tokens."""
    tokenizer = model.tokenizer
    added = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    special: list[Any] = [*added, *tokenizer.all_special_ids, model.spec.mask_id, *model.spec.stop_ids]
    return np.setdiff1d(np.arange(min(len(tokenizer), model.backbone.config.vocab_size)), special)


@torch.no_grad()
def corrected_ids(model: DiffusionLM, responses: Sequence[Response], margin: float = 0.0) -> list[np.ndarray]:
    """Returns each response's tokens, replaced where an ordinary token is likelier by more than `margin`."""
    plans = [
        Plan(r, [View(r.prompt_length, r.canvas[r.prompt_length :], r.positions, np.ones(len(r)))]) for r in responses
    ]
    scorer = Scorer(model)
    picks, best_probability = scorer.likeliest(plans)
    current = scorer(plans).log_probs.exp()
    best, better = picks.cpu().numpy(), (best_probability - current > margin).cpu().numpy()
    tokens = np.concatenate([response.tokens[response.positions] for response in responses])
    tokens = np.where(better & np.isin(best, ordinary_ids(model)), best, tokens)
    return np.split(tokens, np.cumsum([len(response) for response in responses])[:-1])


def changes_in(model: DiffusionLM, text: str, corrected: Sequence[int]) -> list[Change]:
    """Finds where `corrected` differs from the text's tokens. All else stays as written, whatever decoding does."""
    tokenizer = model.tokenizer
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, spans = encoding["input_ids"], [(0, 0), *encoding["offset_mapping"], (len(text), len(text))]
    changes = []
    for index, (old, new) in enumerate(zip(ids, corrected, strict=False)):
        (_, start), (own_start, end), (following, _) = spans[index : index + 3]
        # Tokens that share a character are bytes of it, and cannot be changed one by one.
        if old == new or own_start < start or following < end:
            continue
        before = ids[max(0, index - 1) : index]
        piece = tokenizer.decode([*before, new]).removeprefix(tokenizer.decode(before))
        if "\ufffd" not in piece and piece != text[start:end]:
            changes.append(Change(start, end, text[start:end], piece))
    return changes


def apply_changes(text: str, changes: Sequence[Change]) -> str:
    for change in reversed(changes):
        text = text[: change.start] + change.new + text[change.end :]
    return text


def laid_out(model: DiffusionLM, prompt: list[int], text: str, config: BaseSamplingConfig) -> Response | None:
    """Lays a text out as DSL training does under these settings. With no block size, one stop token follows it."""
    size = config.max_new_tokens if isinstance(config.method, SdeConfig) else config.block_size or 1
    layout = BaseSamplingConfig(max_new_tokens=config.max_new_tokens, block_size=size, stop_at_eos=config.stop_at_eos)
    if model.spec.block_causal:
        raise UserError("Correction needs a bidirectional model, and this one is block-causal.")
    response = reference_response(Sampler(model, layout), prompt, text)
    return response and replace(response, canvas_end=len(response.tokens))


def correct_lines(
    model: DiffusionLM, prompt: Prompt, lines: Sequence[str], config: BaseSamplingConfig, margin: float
) -> list[list[Change]]:
    prompt_ids, responses = encode_prompts(model.tokenizer, [prompt])[0], {}
    for number, line in enumerate(lines, 1):
        if line.strip() and line not in responses:
            if (response := laid_out(model, prompt_ids, line, config)) is None:
                limit = f"sampling.max_new_tokens ({config.max_new_tokens})"
                raise UserError(f"Line {number} is longer than {limit}. Raise it, or break the line.")
            responses[line] = response
    corrected = corrected_ids(model, list(responses.values()), margin) if responses else []
    changes = {line: changes_in(model, line, ids.tolist()) for line, ids in zip(responses, corrected, strict=True)}
    return [changes.get(line, []) for line in lines]
