"""What the benchmark compares with: sampling and scoring as they are plainly written, for prompts of whole blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rl_dlm.analysis.meter import clock
from rl_dlm.models.diffusion_lm import DiffusionLM

D1_PROMPT_NOISE, D1_CLIP = 0.15, 0.5


def _mask_id(model: DiffusionLM) -> int:
    assert model.spec.mask_id is not None
    return model.spec.mask_id


def _block_logits(model: DiffusionLM, logits: Tensor, block: slice) -> Tensor:
    mask_id = torch.tensor([_mask_id(model)], device=logits.device)
    return logits[:, block].float().index_fill(2, mask_id, -torch.inf)


@torch.no_grad()
def uncached_sampling(
    model: DiffusionLM, prompts: Tensor, new_tokens: int, block_size: int, steps: int, rng: torch.Generator | None
) -> tuple[Tensor, float]:
    """Samples in confidence order with full passes; greedily without `rng`. Also returns the bare passes' seconds."""
    mask_id = _mask_id(model)
    canvas = torch.cat([prompts, prompts.new_full((len(prompts), new_tokens), mask_id)], dim=1)
    bare = 0.0
    for start in range(prompts.shape[1], canvas.shape[1], block_size):
        block = slice(start, start + block_size)
        for step in range(steps):
            started = clock(model.device)
            logits = model.logits(canvas)
            bare += clock(model.device) - started
            probabilities = _block_logits(model, logits, block).softmax(-1)
            if rng is None:
                tokens = probabilities.argmax(-1)
            else:
                mass = probabilities.cumsum(-1)
                point = torch.rand(*mass.shape[:2], 1, generator=rng, device=mass.device) * mass[..., -1:]
                tokens = torch.searchsorted(mass, point)[..., 0]
            confidence = probabilities.gather(2, tokens[..., None])[..., 0].masked_fill(canvas[:, block] != mask_id, -1)
            chosen = confidence.topk(block_size // steps + (step < block_size % steps)).indices
            canvas[:, block].scatter_(1, chosen, tokens.gather(1, chosen))
    return canvas, bare


def block_pass(model: DiffusionLM, texts: Tensor, block: slice, masked: Tensor) -> Tensor:
    """Computes l_b for [batch, length] texts, from one full pass with the [batch, block] positions `masked`."""
    ids = texts.clone()
    ids[:, block.stop :] = _mask_id(model)
    ids[:, block].masked_fill_(masked, _mask_id(model))
    log_probs = _block_logits(model, model.logits(ids), block).log_softmax(-1).gather(2, texts[:, block, None])[..., 0]
    return (log_probs * masked).sum(1) * masked.shape[1] / masked.sum(1)


def mean_field_pass(model: DiffusionLM, texts: Tensor, masked_prompt: Tensor) -> Tensor:
    """Computes d1's [batch, completion] log-probabilities, with these [batch, prompt] and all later tokens masked."""
    completion = slice(masked_prompt.shape[1], None)
    ids = torch.full_like(texts, _mask_id(model))
    ids[:, : completion.start] = texts[:, : completion.start].masked_fill(masked_prompt, _mask_id(model))
    log_probs = _block_logits(model, model.logits(ids), completion).log_softmax(-1)
    return log_probs.gather(2, texts[:, completion, None])[..., 0]


def d1_losses(
    model: DiffusionLM, texts: Tensor, prompt_tokens: int, advantages: Tensor, updates: int, rng: torch.Generator
) -> Iterator[Tensor]:
    """Yields d1's loss for each update on a batch, without its KL term. Update the weights before taking the next.

    Each update has a prompt mask of its own, and so its own pass of the old policy, unless it is the only one.
    """
    masks = torch.rand(updates, len(texts), prompt_tokens, generator=rng, device=texts.device) < D1_PROMPT_NOISE
    with torch.no_grad():
        old = [mean_field_pass(model, texts, mask) for mask in masks] if updates > 1 else []
    for update, mask in enumerate(masks):
        new = mean_field_pass(model, texts, mask)
        ratio = (new - (old[update] if old else new.detach())).exp()
        clipped = ratio.clamp(1 - D1_CLIP, 1 + D1_CLIP)
        yield -torch.minimum(ratio * advantages[:, None], clipped * advantages[:, None]).mean()
