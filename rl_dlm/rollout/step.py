"""A denoising step, as a function of tensors: it draws no noise, reads no value, and so never waits for the device.

A user's own order is the exception.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.custom_order import Step, custom_priorities
from rl_dlm.rollout.passes import Body
from rl_dlm.rollout.unmasking import BLIND_ORDERS, Draw, draw, highest, with_threshold
from rl_dlm.user_functions import is_custom


class Window(NamedTuple):
    """The positions that a step may fill, as [rows, window] tensors."""

    positions: Tensor
    masked: Tensor
    sources: Tensor
    """Where among the pass's states each position is predicted."""
    token_noise: Tensor
    order_noise: Tensor


def _must_go_first(model: DiffusionLM, window: Window) -> Tensor:
    """Marks what must be revealed first: a block's first token, if it is read from the text before the block."""
    is_first = torch.arange(window.masked.shape[1], device=window.masked.device) == 0
    return window.masked & is_first & model.spec.reveals_first_token_first


def _in_first_sub_block(window: Window, size: int) -> Window:
    """Leaves masked only the positions of each row's first sub-block that has a mask."""
    sub_block = torch.arange(window.masked.shape[1], device=window.masked.device) // size
    first = torch.where(window.masked, sub_block, len(sub_block)).amin(1, keepdim=True)
    return window._replace(masked=window.masked & (sub_block == first))


def _blind_priority(config: BaseSamplingConfig, window: Window) -> Tensor:
    return window.order_noise if config.order == "random" else -window.positions.float()


def chooses_before_drawing(config: BaseSamplingConfig) -> bool:
    """Whether a step knows its positions without the logits, so that the head can skip the others."""
    return config.order in BLIND_ORDERS and config.threshold is None


def draw_at(
    model: DiffusionLM, config: BaseSamplingConfig, body: Body, window: Window, candidates: Tensor, head_rows: Tensor
) -> Draw:
    """Runs a pass, and draws a token for each of the [rows, window] candidates. The other entries mean nothing.

    The head runs on as many positions as `head_rows` counts, from 0: the candidates, and then any others as padding.
    """
    cells = (~candidates).flatten().to(torch.uint8).argsort(stable=True)[head_rows]
    logits = model.token_logits(body(model, window.sources.flatten()[cells]), widened=False)
    order_noise = window.order_noise.flatten()[cells]
    drawn = draw(logits, window.token_noise.flatten()[cells], config, order_noise)
    if is_custom(config.order):
        masked = window.masked.flatten()[cells].nonzero()[:, 0]
        # Unless a sampler edits tokens, the masked cells come first, and a slice copies no logits.
        index = slice(len(masked)) if candidates is window.masked else masked
        step = Step(*(each[index] for each in (window.positions.flatten()[cells], drawn.token, order_noise, logits)))
        priorities = custom_priorities(config.order, step, window.masked.sum(1).tolist())
        drawn = drawn._replace(priority=priorities.new_zeros(len(cells)).index_put((masked,), priorities))
    return Draw(*(each.new_zeros(candidates.numel()).index_put((cells,), each).view_as(candidates) for each in drawn))


def choose(
    model: DiffusionLM, config: BaseSamplingConfig, window: Window, counts: Tensor, drawn: Draw | None = None
) -> Tensor:
    """Marks the [rows, window] positions that are revealed: `counts` of each block, or more by a threshold.

    `counts` is [rows], or [rows, blocks] for a window of several blocks. Only a blind order can do without `drawn`.
    """
    masked, first, by_block = window.masked, _must_go_first(model, window), (*counts.shape, -1)
    priority = _blind_priority(config, window) if drawn is None or config.order in BLIND_ORDERS else drawn.priority
    chosen = highest(priority.masked_fill(first, torch.inf).view(by_block), masked.view(by_block), counts)
    if drawn is not None and config.threshold is not None:
        chosen = with_threshold(chosen, (masked & (drawn.confidence > config.threshold) | first).view(by_block))
    chosen = chosen.view_as(masked)
    # Such a model reveals a block's first token in a step of its own.
    return torch.where(first.any(1, keepdim=True), first, chosen) if model.spec.first_token_from_prefix else chosen


def denoise(
    model: DiffusionLM, config: BaseSamplingConfig, body: Body, window: Window, counts: Tensor, head_rows: Tensor
) -> tuple[Draw, Tensor]:
    """Runs a pass, draws tokens, and marks the positions that `choose` reveals."""
    if config.sub_block_size:
        window = _in_first_sub_block(window, config.sub_block_size)
    if chooses_before_drawing(config):
        chosen = choose(model, config, window, counts)
        return draw_at(model, config, body, window, chosen, head_rows), chosen
    drawn = draw_at(model, config, body, window, window.masked, head_rows)
    return drawn, choose(model, config, window, counts, drawn)
