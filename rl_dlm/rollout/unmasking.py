"""The rules of one denoising step: which token to draw, and which positions to reveal."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_dlm.rollout.config import BaseSamplingConfig

# These orders rank without the logits, so unless there is a threshold the head can skip what they pass over.
BLIND_ORDERS = ("random", "left_to_right", "fork")
BUCKET_SIZE = 256
# Logits that are drawn from at once: what a CPU keeps in its cache, and a bound on a GPU's memory.
CPU_LOGITS, GPU_LOGITS = 2**19, 2**27


class Draw(NamedTuple):
    """Holds what was drawn at each position, as [tokens] tensors."""

    token: Tensor
    log_prob: Tensor
    probability: Tensor
    """The token's own, before temperature and filters."""
    confidence: Tensor
    """What a threshold is compared with."""
    priority: Tensor
    entropy: Tensor
    """The entropy of the distribution that the token was drawn from, which is 0 if greedy."""


def step_count(tokens: np.ndarray, steps: int, step: np.ndarray) -> np.ndarray:
    """Counts the tokens of a block that a step reveals: an even split, with the remainder going to the first steps."""
    return tokens // steps + (step < tokens % steps)


def _filtered(probabilities: Tensor, config: BaseSamplingConfig) -> Tensor:
    """Zeroes all but the top k, then all but the smallest set that holds top_p of those. It does not renormalise."""
    if config.top_k is None and config.top_p == 1:
        return probabilities
    ranked, tokens = probabilities.topk(min(config.top_k or probabilities.shape[1], probabilities.shape[1]))
    if config.top_p < 1:
        mass = ranked.cumsum(-1)
        ranked = ranked.masked_fill(mass - ranked >= config.top_p * mass[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, ranked)


def _locate(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the [tokens, 1] entries that `uniform` falls in, and how far into each. A weight of 0 is never hit."""
    mass = weights.cumsum(-1)
    total = mass[:, -1:]
    point = torch.minimum(uniform * total, torch.nextafter(total, torch.zeros_like(total)))
    index = torch.searchsorted(mass, point, right=True).clamp_(max=mass.shape[1] - 1)
    return index, (1 - (mass.gather(1, index) - point) / weights.gather(1, index)).clamp_(min=0)


def _inverse_cdf(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Draws tokens by the inverse CDF: one uniform number each, where Gumbel noise takes one for each logit.

    It finds a bucket of the vocabulary, then the token in it: a running sum over all is slow, and loses precision.
    """
    size = probabilities.shape[1]
    if size <= BUCKET_SIZE:
        return _locate(probabilities, uniform[:, None])[0]
    whole, rest = probabilities.tensor_split([size - size % BUCKET_SIZE], dim=1)
    sums = torch.cat([whole.unflatten(1, (-1, BUCKET_SIZE)).sum(2), rest.sum(1, keepdim=True)], dim=1)
    bucket, within = _locate(sums, uniform[:, None])
    tokens = bucket * BUCKET_SIZE + torch.arange(BUCKET_SIZE, device=bucket.device)
    inside = tokens.clamp(max=size - 1)
    return inside.gather(1, _locate(probabilities.gather(1, inside) * (tokens < size), within)[0])


def draw(logits: Tensor, uniform: Tensor, config: BaseSamplingConfig, second: Tensor | None = None) -> Draw:
    """Draws from [tokens, vocab] logits with [tokens] uniform numbers. `fork` and `tempered` need `second` ones too.

    Confidence and priority come from the model's own distribution, before temperature and filters, as in LLaDA.
    """
    second = uniform if second is None else second
    if torch.compiler.is_compiling():  # fused, it keeps few copies of the logits
        return _draw(logits.float(), uniform, second, config)
    rows = (CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // logits.shape[1] + 1
    chunks = zip(logits.split(rows), uniform.split(rows), second.split(rows), strict=True)
    draws = [_draw(chunk.float(), first, again, config) for chunk, first, again in chunks]
    return Draw(*map(torch.cat, zip(*draws, strict=True)))


def _entropy(weights: Tensor) -> Tensor:
    """Computes the [tokens] entropies of [tokens, vocab] weights that need not add up to 1."""
    total, logs = weights.sum(-1), weights.clamp(min=torch.finfo(weights.dtype).tiny).log_()
    return total.log() - logs.mul_(weights).sum(-1) / total


def _draw(logits: Tensor, uniform: Tensor, second: Tensor, config: BaseSamplingConfig) -> Draw:
    plain = logits.softmax(-1)
    tempered = plain if config.temperature in (0, 1) else (logits / config.temperature).softmax(-1)
    if config.temperature:
        weights = _filtered(tempered, config)
        token, entropy = _inverse_cdf(weights, uniform), _entropy(weights)
    else:
        token, entropy = logits.argmax(-1, keepdim=True), torch.zeros_like(uniform)
    probability = plain.gather(1, token)[:, 0]
    confidence = probability if config.order in ("confidence", "fork") else plain.amax(-1)
    if config.order == "fork" and config.temperature and config.threshold is not None:
        # A token that failed the threshold is from the policy's tail, so a fallback is drawn afresh.
        token = torch.where(confidence[:, None] > config.threshold, token, _inverse_cdf(weights, second))
        probability = plain.gather(1, token)[:, 0]
    if config.order == "entropy":
        priority = -torch.special.entr(plain).sum(-1)
    elif config.order == "margin":
        priority = confidence - plain.topk(2).values[:, 1]
    elif config.order == "tempered" and config.temperature:
        # Gumbel noise makes the highest priority a draw from softmax(confidence / order_temperature).
        gumbel = -(-second.clamp(min=torch.finfo(second.dtype).tiny).log()).log()
        priority = confidence + config.order_temperature * gumbel
    else:
        priority = confidence
    return Draw(token[:, 0], tempered.gather(1, token)[:, 0].log(), probability, confidence, priority, entropy)


def highest(priority: Tensor, masked: Tensor, count: Tensor) -> Tensor:
    """Marks the `count` [...] masked positions of highest [..., block] priority; the leftmost wins a tie."""
    ranked = priority.masked_fill(~masked, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    return masked & (ranked.argsort(dim=-1) < count[..., None])


def with_threshold(chosen: Tensor, above: Tensor) -> Tensor:
    """Marks, in each block of [..., block], the positions above the threshold, unless more than those were chosen."""
    return torch.where(above.sum(-1, keepdim=True) >= chosen.sum(-1, keepdim=True), above, chosen)
