"""MultiBD decoding (Jin et al., 2026): a running set of blocks in a Block Buffer.

A row's buffer runs from `start` to `end`. Blocks before `settled` are final, and the next pass caches them. Dummy slots
cannot influence earlier ones, so they are left out of the pass. The device runs the default sampler's step, and the
host reads its tokens back once and keeps the rest of the books.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.methods.multi_block.config import MultiBlockConfig
from rl_dlm.rollout.batch import GIVEN, DecodeBatch
from rl_dlm.rollout.block_sampler import BlockSampler
from rl_dlm.rollout.passes import Body
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request
from rl_dlm.rollout.step import Window, choose, draw_at

# In editing mode, a block that keeps changing is final this many passes after its last mask went.
EDITING_PASSES = 16


class MultiBlockSampler(BlockSampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spec.attention != "block_causal":
            raise UserError(f"sampling.multi_block needs a block-causal model, and this one is {self.spec.attention}.")
        self.buffer = cast(MultiBlockConfig, self.config.method)
        if self.config.compile and self.buffer.edit_threshold is not None:
            raise UserError("Editing mode runs eagerly. Remove sampling.compile, or multi_block.edit_threshold.")

    @property
    def usual_width(self) -> int:
        slots = self.buffer.slots
        return (2 * slots if self.buffer.add_threshold is None else slots + 1) * self.block_size

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        # By request: where its final blocks end, whether no further block may open, and each slot's masks.
        lengths = [len(request.prompt_ids) for request in requests]
        self.settled = np.array([self.spec.first_block_start(length, self.block_size) for length in lengths])
        self.held = np.zeros(len(requests), dtype=bool)
        self.masks = np.full((len(requests), self.buffer.slots), self.block_size)
        self.masks[:, 0] -= lengths - self.settled
        return super().decode(requests, group_size)

    def _open_slots(self, batch: DecodeBatch) -> None:
        progress, size = batch.progress, self.block_size
        width, free = self.buffer.slots * size, ~self.held[progress["request"]]
        if self.buffer.add_threshold is None:
            wanted = self.settled[progress["request"]] + np.where(free, width, size)
            progress["end"] = wanted.clip(progress["end"], progress["canvas_end"])
            return
        used = progress["end"] - progress["start"]  # as in the paper, a block keeps its slot until it is cached
        free &= 1 - progress["masks"] / size >= self.buffer.add_threshold
        room = (used < width) & (progress["end"] < progress["canvas_end"])
        # After a prompt of whole blocks, the first pass has already had its new block.
        room &= (progress["step"] > 0) | (progress["start"] < progress["prompt_length"])
        progress["end"] += size * (room & (free | (used == 0)))

    def _denoise(self, batch: DecodeBatch) -> None:
        progress, slots, size = batch.progress, self.buffer.slots, self.block_size
        self._open_slots(batch)
        progress["start"] = self.settled[progress["request"]]
        if self.spec.logit_shift:
            progress["cached"] = np.minimum(progress["cached"], progress["start"] - 1).clip(min=0)
        body, window = self._prepare(batch, slots * size, np.ones(batch.live, bool))
        positions = progress["start"][:, None, None] + np.arange(slots * size).reshape(slots, size)
        generated = (progress["prompt_length"][:, None, None] <= positions) & (
            positions < progress["end"][:, None, None]
        )
        if self.buffer.edit_threshold is None:
            ready, stable = self._fill(batch, body, window, generated)
        else:
            ready, stable = self._fill_and_edit(batch, body, window, generated)
        progress["step"] += 1
        tokens = batch.tokens.gather(1, window.positions).cpu().numpy()[: batch.live].reshape(generated.shape)
        stops = (generated & np.isin(tokens, self.spec.stop_ids)).any(2) & self.config.stop_at_eos
        self.held[progress["request"]] = stops.any(1) | ~stable
        self._settle(batch, (generated & (tokens == self.spec.mask_id)).sum(2), ready, stops)
        if self.config.stop:
            self._end_at_stop_texts(batch)

    def _fill(self, batch: DecodeBatch, body: Body, window: Window, generated: np.ndarray) -> tuple[np.ndarray, ...]:
        """Reveals every position above the threshold; failing that, the best one of a block that is due a token.

        `generated` is [rows, slots, block]. Returns which [rows, slots] may settle, and which [rows] may open a slot.
        """
        is_open = generated[:, :, -1]
        masks = self.masks[batch.progress["request"]] * is_open
        due = masks > 0
        due[:, 1:] &= 1 - masks[:, :-1] / self.block_size >= self.buffer.semi_threshold
        self._step(batch, body, window, due.astype(np.int64), int(masks.sum()))
        return is_open, np.ones(batch.live, bool)

    def _fill_and_edit(
        self, batch: DecodeBatch, body: Body, window: Window, generated: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Does the same in editing mode, where every block is due a token and filled tokens may change."""
        is_open, at = generated[:, :, -1], window.positions
        candidates = batch.reveal_steps.gather(1, at) != GIVEN
        head_rows = self._head_rows(batch, window, int(generated.sum()))
        drawn = draw_at(self.model, self.config, body, window, candidates, head_rows)
        filled = candidates & ~window.masked
        differs = filled & (drawn.token != batch.tokens.gather(1, at))
        edited = differs & (drawn.probability > cast(float, self.buffer.edit_threshold))
        self._reveal(batch, window, drawn, choose(self.model, self.config, window, batch.by_row(is_open), drawn))
        edits = (batch.tokens, drawn.token), (batch.log_probs, drawn.log_prob), (batch.entropies, drawn.entropy)
        for stored, new in edits:
            stored.scatter_(1, at, torch.where(edited, new, stored.gather(1, at)))

        figures: Tensor = torch.stack([window.masked | edited, filled, differs, batch.reveal_steps.gather(1, at)])
        changed, had, differing, steps = figures.cpu().numpy()[:, : batch.live].reshape(4, *generated.shape)
        ready = ~changed.any(2) | (batch.progress["step"][:, None] - steps.max(2) >= EDITING_PASSES)
        last = np.arange(batch.live), (is_open.sum(1) - 1).clip(min=0)
        stability = 1 - differing[last].sum(1) / had[last].sum(1).clip(min=1)
        return is_open & ready, stability >= self.buffer.stable_threshold

    def _settle(self, batch: DecodeBatch, masks: np.ndarray, ready: np.ndarray, stops: np.ndarray) -> None:
        """Settles the leading blocks that are ready and have no masks, given [rows, slots] figures after a pass."""
        progress, size = batch.progress, self.block_size
        slots, opened = np.arange(self.buffer.slots), (progress["end"] - progress["start"]) // size
        settled, rows = (ready & (masks == 0)).cumprod(1).sum(1), np.arange(batch.live)
        progress["masks"] = masks[rows, (opened - 1).clip(min=0)]
        moved = slots + settled[:, None]
        kept = masks[rows[:, None], moved % len(slots)]
        self.masks[progress["request"]] = np.where(moved < opened[:, None], kept, size)
        # Later blocks cannot change the text up to a settled stop token, so the row ends with that block.
        stopped = stops & (slots < settled[:, None])
        ends, ended = progress["start"] + size * (stopped.argmax(1) + 1), stopped.any(1)
        progress["end"][ended] = progress["canvas_end"][ended] = ends[ended]
        self.settled[progress["request"]] = np.where(ended, ends, progress["start"] + size * settled)

    def _end_at_stop_texts(self, batch: DecodeBatch) -> None:
        """Ends each row with the first of its newly settled blocks that completes a stop text."""
        progress, size = batch.progress, self.block_size
        rows = np.flatnonzero((settled := self.settled[progress["request"]]) > progress["start"])
        for row, ids in zip(rows, batch.responses(rows, settled[rows]), strict=True):
            for end in range(progress["start"][row] + size, settled[row] + 1, size):
                if self.has_stopped(ids[: end - progress["prompt_length"][row]], size):
                    progress["end"][row] = progress["canvas_end"][row] = self.settled[progress["request"][row]] = end
                    break

    def _close_blocks(self, batch: DecodeBatch) -> np.ndarray:
        return np.flatnonzero(self.settled[batch.progress["request"]] == batch.progress["canvas_end"])
