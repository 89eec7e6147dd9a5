"""Plans the body's passes for a batch, on as few positions as the cache allows."""

from collections.abc import Hashable, Iterable
from typing import Protocol

import numpy as np
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.batch import DecodeBatch
from rl_dlm.rollout.buckets import NoBuckets
from rl_dlm.rollout.packed_pass import pack, ragged_range


class Body(Protocol):
    def __call__(self, model: DiffusionLM, needed: Tensor) -> Tensor:
        """Runs a pass that has been planned, and returns the [needed, width] states at these places in it."""


def _first_equal(rows: np.ndarray, keys: Iterable[Hashable]) -> list[int]:
    """Returns, for each of these rows, the first of them that has the same key."""
    first_row: dict[Hashable, int] = {}
    return [first_row.setdefault(key, row) for row, key in zip(rows, keys, strict=True)]


def first_with_same_prompt(batch: DecodeBatch, rows: np.ndarray) -> list[int]:
    return _first_equal(rows, (tuple(batch.requests[index].prompt_ids) for index in batch.progress["request"][rows]))


def stand_ins(batch: DecodeBatch, cache: str) -> np.ndarray:
    """Returns, for each live row, the row that is run for it, since rows that are in one state need only one pass.

    A group's rows are all alike until their first step. Later only their tokens can tell, which a device would make the
    host wait for, and which do not show what an approximate cache holds.
    """
    rows, progress = np.arange(batch.live), batch.progress
    if cache == "exact" and isinstance(batch.buckets, NoBuckets):
        layouts, tokens = progress[["prompt_length", "start", "end"]].tolist(), batch.tokens[: batch.live].numpy()
        return np.array(_first_equal(rows, zip(layouts, map(np.ndarray.tobytes, tokens), strict=True)))
    new = np.flatnonzero(progress["step"] == 0)
    rows[new] = first_with_same_prompt(batch, new)
    return rows


def share_first_refresh(batch: DecodeBatch, cache: str) -> None:
    """Copies what a group's first pass has cached to the rows that it stood in for."""
    stand_in = stand_ins(batch, cache)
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
    return packed.run(model, packed.positions.new_zeros(1), attend)


def plan_pass(model: DiffusionLM, batch: DecodeBatch, cache: str, active: np.ndarray) -> tuple[Body, np.ndarray]:
    """Plans a step's pass over the live rows that are `active`.

    Also returns where each live row's position 0 would lie among the states.
    """
    progress, rows = batch.progress, np.arange(batch.live)
    canvas_end = progress["canvas_end"].copy()
    stand_in = stand_ins(batch, cache)
    if model.is_encoder:  # it runs its own attention, on padded rows
        distinct, original = np.unique(stand_in, return_inverse=True)
        ids, lengths = batch.tokens[batch.to_device(distinct), : canvas_end.max()], canvas_end[distinct]
        return lambda model, needed: model.padded_states(ids, lengths).flatten(0, 1)[needed], original * ids.shape[1]
    active = active & (stand_in == rows)
    if model.spec.block_causal:
        # Blocks that were just finished, or that a stand-in ran, are still uncached. This same pass writes their keys.
        first, last = progress["cached"].copy(), progress["end"]
        progress["cached"][active] = progress["start"][active].clip(min=0)
    else:
        # Fast-dLLM: a block's first step refreshes the whole cache, and its later steps read stale entries.
        whole = (progress["block_step"] == 0) | (cache == "exact")
        first = np.where(whole, 0, progress["start"] - model.spec.logit_shift)
        last = np.where(whole | (cache == "prefix"), canvas_end, progress["end"])
    last = np.where(active, last, first)
    return pack(model, batch, rows, first, last, batch.cache), ((last - first).cumsum() - last)[stand_in]
