"""Plans the body's passes for a batch, on as few positions as the cache allows."""

from typing import Protocol

import numpy as np
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.batch import DecodeBatch
from rl_dlm.rollout.packed_pass import pack, ragged_range


class Body(Protocol):
    def __call__(self, model: DiffusionLM, needed: Tensor) -> Tensor:
        """Runs a pass that has been planned, and returns the [needed, width] states at these places in it."""


def first_with_same_prompt(batch: DecodeBatch, rows: np.ndarray) -> list[int]:
    """Returns, for each of these rows, the first of them that has the same prompt."""
    first_row: dict[tuple[int, ...], int] = {}
    prompts = (tuple(batch.requests[index].prompt_ids) for index in batch.progress["request"][rows])
    return [first_row.setdefault(prompt, row) for row, prompt in zip(rows, prompts, strict=True)]


def stand_ins(batch: DecodeBatch) -> np.ndarray:
    """Returns, for each live row, the row that is run for it. Until their first step, a group's rows are all alike."""
    rows, new = np.arange(batch.live), np.flatnonzero(batch.progress["step"] == 0)
    rows[new] = first_with_same_prompt(batch, new)
    return rows


def share_first_refresh(batch: DecodeBatch) -> None:
    """Copies what a group's first pass has cached to the rows that it stood in for."""
    stand_in = stand_ins(batch)
    if batch.cache is not None and len(others := np.flatnonzero(stand_in != np.arange(batch.live))):
        batch.cache.copy_rows(batch.to_device(stand_in[others]), batch.to_device(others))


def prefill(model: DiffusionLM, batch: DecodeBatch, rows: np.ndarray) -> Tensor | None:
    """Caches the whole blocks of these block-causal rows' prompts, encoding each distinct prompt once.

    Returns the [1, width] state of the pass's first token, or None if no pass was needed.
    """
    progress = batch.progress
    cached = progress["start"][rows]
    if model.spec.causal_prefix:
        cached = cached - 1  # the first token is read from the prompt's last, which joins the first step
    elif model.spec.logit_shift:
        # A first token that opens a block is read from the block before it, which joins the first step.
        cached = cached - batch.block_size * (cached == progress["prompt_length"][rows])
    cached = cached.clip(min=0)
    progress["cached"][rows] = cached
    if not cached.any():
        return None
    distinct, original = np.unique(first_with_same_prompt(batch, rows), return_inverse=True)
    lengths = progress["cached"][distinct]
    packed = pack(model, batch, distinct, np.zeros_like(lengths), lengths, cache=None)
    copy, positions = ragged_range(np.zeros_like(cached), cached)
    targets = ((lengths.cumsum() - lengths)[original][copy] + positions, rows[copy], positions)
    assert batch.cache is not None
    attend = batch.cache.recording(packed.attend(), *map(batch.to_device, targets))
    return model.packed_states(packed.inputs, packed.positions, attend, packed.positions.new_zeros(1))[:1]


def plan_pass(model: DiffusionLM, batch: DecodeBatch, cache: str, active: np.ndarray) -> tuple[Body, np.ndarray]:
    """Plans a step's pass over the live rows that are `active`.

    Also returns where each live row's position 0 would lie among the states.
    """
    progress, rows = batch.progress, np.arange(batch.live)
    canvas_end = progress["canvas_end"].copy()
    if model.is_encoder:  # it runs its own attention, on padded rows
        ids = batch.tokens[: batch.live, : canvas_end.max()]
        return lambda model, needed: model.padded_states(ids, canvas_end).flatten(0, 1)[needed], rows * ids.shape[1]
    stand_in = stand_ins(batch)
    active = active & (stand_in == rows)
    if model.spec.block_causal:
        # A block that was just finished is still uncached, so its final keys are written by this same pass.
        first, last = progress["cached"].copy(), progress["end"]
        progress["cached"][active] = progress["start"][active].clip(min=0)
    else:
        # Fast-dLLM: a block's first step refreshes the whole cache, and its later steps read stale entries.
        whole = (progress["block_step"] == 0) | (cache == "exact")
        first = np.where(whole, 0, progress["start"] - model.spec.logit_shift)
        last = np.where(whole | (cache == "prefix"), canvas_end, progress["end"])
    last = np.where(active, last, first)
    return pack(model, batch, rows, first, last, batch.cache), ((last - first).cumsum() - last)[stand_in]
