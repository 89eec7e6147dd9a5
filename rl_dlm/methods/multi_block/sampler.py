"""MultiBD decoding (Jin et al., 2026): a running set of blocks in a Block Buffer.

A row's buffer runs from `start` to `end`. Blocks before `settled` are final, and keep their slots until the next pass
has cached them. Dummy slots cannot influence earlier ones, so they are left out of the pass.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.methods.multi_block.config import MultiBlockConfig
from rl_dlm.rollout.batch import GIVEN, MASKED, DecodeBatch
from rl_dlm.rollout.block_sampler import BlockSampler
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request
from rl_dlm.rollout.step import Window, blind_priority, draw_at, first_alone, must_go_first
from rl_dlm.rollout.unmasking import BLIND_ORDERS, Draw, highest, with_threshold

# In editing mode, a block that keeps changing is final this many passes after its last mask went.
EDITING_PASSES = 16


class MultiBlockSampler(BlockSampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spec.attention != "block_causal":
            raise UserError(f"sampling.multi_block needs a block-causal model, and this one is {self.spec.attention}.")
        self.buffer = cast(MultiBlockConfig, self.config.method)

    @property
    def usual_width(self) -> int:
        return (self.buffer.slots + 1) * self.block_size

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        # By request: where its final blocks end, and whether no further block may open.
        starts = [self.spec.first_block_start(len(request.prompt_ids), self.block_size) for request in requests]
        self.settled, self.held = np.array(starts), np.zeros(len(requests), dtype=bool)
        return super().decode(requests, group_size)

    def _by_slot(self, values: Tensor) -> Tensor:
        """Reshapes [rows, window] to [rows, slots, block]."""
        return values.unflatten(1, (self.buffer.slots, self.block_size))

    def _open_slot(self, batch: DecodeBatch) -> None:
        progress, size = batch.progress, self.block_size
        used = progress["end"] - progress["start"]
        wanted = (1 - progress["masks"] / size >= self.buffer.add_threshold) & ~self.held[progress["request"]]
        room = (used < self.buffer.slots * size) & (progress["end"] < progress["canvas_end"])
        # After a prompt of whole blocks, the first pass has already had its new block.
        room &= (progress["step"] > 0) | (progress["start"] < progress["prompt_length"])
        progress["end"] += size * (room & (wanted | (used == 0)))

    def _denoise(self, batch: DecodeBatch) -> None:
        progress, editing = batch.progress, self.buffer.edit_threshold is not None
        self._open_slot(batch)
        progress["start"] = self.settled[progress["request"]]
        if self.spec.logit_shift:
            progress["cached"] = np.minimum(progress["cached"], progress["start"] - 1).clip(min=0)
        body, window = self._prepare(batch, self.buffer.slots * self.block_size, np.ones(batch.live, bool))
        at = torch.arange(len(window.positions), device=batch.device)[:, None], window.positions
        steps, before = batch.reveal_steps[at], batch.tokens[at]
        generated = (window.positions < batch.by_row(progress["end"])[:, None]) & (steps != GIVEN)
        masked = generated & window.masked
        window, candidates = window._replace(masked=masked), generated if editing else masked
        head_rows = self._head_rows(batch, window, int(candidates.sum()))
        drawn = draw_at(self.model, self.config, body, window, candidates, head_rows)
        self._reveal(batch, window, drawn, self._fill(window, drawn))
        progress["step"] += 1

        filled = candidates & ~masked
        differs = filled & (drawn.token != before)
        edited = differs & (drawn.probability > (self.buffer.edit_threshold or 0))
        if editing:
            for stored, new in (
                (batch.tokens, drawn.token),
                (batch.log_probs, drawn.log_prob),
                (batch.entropies, drawn.entropy),
            ):
                stored[at] = torch.where(edited, new, stored[at])
        stops = (
            generated & torch.isin(batch.tokens[at], before.new_tensor(self.spec.stop_ids)) & self.config.stop_at_eos
        )
        flags = (generated & (batch.reveal_steps[at] == MASKED), masked | edited, filled, differs, stops)
        counts = [self._by_slot(flag).sum(2) for flag in flags]
        figures = torch.stack([*counts, self._by_slot(batch.reveal_steps[at]).amax(2)])
        self._mark(batch, figures.cpu().numpy()[:, : batch.live])
        if self.config.stop:
            self._end_at_stop_texts(batch)

    def _fill(self, window: Window, drawn: Draw) -> Tensor:
        """Chooses every position above the threshold; failing that, the best one of a block that is due a token."""
        config, masked, forced = self.config, window.masked, must_go_first(self.model, window)
        # The block before the first slot is complete.
        previous = torch.nn.functional.pad(1 - self._by_slot(masked).sum(2)[:, :-1] / self.block_size, (1, 0), value=1)
        due = (previous >= self.buffer.semi_threshold) | (self.buffer.edit_threshold is not None)
        priority = blind_priority(config, window) if config.order in BLIND_ORDERS else drawn.priority
        blocks = (-1, self.block_size)
        chosen = highest(
            priority.masked_fill(forced, torch.inf).view(blocks), masked.view(blocks), due.flatten().long()
        )
        if config.threshold is not None:
            chosen = with_threshold(chosen, (masked & (drawn.confidence > config.threshold) | forced).view(blocks))
        return first_alone(self.model, forced, chosen.view_as(masked))

    def _mark(self, batch: DecodeBatch, figures: np.ndarray) -> None:
        """Settles the leading blocks that are ready, from six [rows, slots] figures of the pass."""
        masks, changes, filled, differing, stops, last_fill = figures
        progress, size = batch.progress, self.block_size
        slots, active = np.arange(self.buffer.slots), (progress["end"] - progress["start"]) // size
        ready = (masks == 0) & (slots < active[:, None])
        if self.buffer.edit_threshold is not None:
            ready &= (changes == 0) | (progress["step"][:, None] - 1 - last_fill >= EDITING_PASSES)
        settled = ready.cumprod(1).sum(1)

        last = np.arange(batch.live), (active - 1).clip(min=0)
        stability = 1 - differing[last] / filled[last].clip(min=1)
        progress["masks"] = masks[last]
        self.held[progress["request"]] = stops.any(1) | (stability < self.buffer.stable_threshold)
        # Later blocks cannot change the text up to a settled stop token, so the row ends with that block.
        stopped = (stops > 0) & (slots < settled[:, None])
        ends, rows = progress["start"] + size * (stopped.argmax(1) + 1), stopped.any(1)
        progress["end"][rows] = progress["canvas_end"][rows] = ends[rows]
        self.settled[progress["request"]] = np.where(rows, ends, progress["start"] + size * settled)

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
