"""Encodes texts as latents, and decodes latents as texts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.references import reference_response
from rl_dlm.methods.crocodil.guide import Guide
from rl_dlm.methods.crocodil.sampler import Decoder
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Sampler


def _prompt_ids(model: DiffusionLM, prompts: Sequence[Prompt] | None, count: int) -> list[list[int]]:
    if prompts is not None and len(prompts) != count:
        raise UserError(f"There are {len(prompts)} prompts for {count} texts. Give one for each, or none.")
    return encode_prompts(model.tokenizer, [""] * count if prompts is None else prompts)


@torch.no_grad()
def encode_latents(
    model: DiffusionLM, texts: Sequence[str], config: BaseSamplingConfig, prompts: Sequence[Prompt] | None = None
) -> Tensor:
    """Encodes texts as [texts, registers, latent] latents. `config` lays each out, so pass the one of training."""
    if isinstance(texts, str) or not texts:
        raise UserError("`texts` must be a list of at least one text.")
    guide, sampler, rows = Guide.of(model), Sampler(model, config), []
    for prompt, text in zip(_prompt_ids(model, prompts, len(texts)), texts, strict=True):
        if (response := reference_response(sampler, prompt, text)) is None:
            raise UserError(f"A text is longer than max_new_tokens ({config.max_new_tokens}): {text!r:.80}. Raise it.")
        rows.append(response.tokens.tolist())
    size = config.batch_size
    return torch.cat([guide.encoder(model, rows[first : first + size]) for first in range(0, len(rows), size)])


def decode_latents(
    model: DiffusionLM,
    latents: Tensor,
    config: BaseSamplingConfig,
    prompts: Sequence[Prompt] | None = None,
    seed: int = 0,
) -> list[Rollout]:
    """Samples a rollout under each of [texts, registers, latent] latents. Trailing registers may be left out."""
    settings = Guide.of(model).settings
    if latents.ndim != 3 or latents.shape[1] > settings["registers"] or latents.shape[2] != settings["latent_width"]:
        shape = f"[texts, {settings['registers']} or fewer, {settings['latent_width']}]"
        raise UserError(f"`latents` is {list(latents.shape)}, but this model takes {shape}.")
    if config.method or config.cache != "exact":
        raise UserError(
            "The latents are given, so `config` takes no `cache`, and no section such as `latent`. Remove it."
        )
    keys = [(seed, 0, index) for index in range(len(latents))]
    return Decoder(model, config, latents.to(model.device)).sample(_prompt_ids(model, prompts, len(latents)), keys, 1)
