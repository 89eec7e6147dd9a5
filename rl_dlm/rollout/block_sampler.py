"""Batched blockwise sampling. Waiting prompts take the places of finished ones."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rl_dlm.randomness import Key
from rl_dlm.rollout.batch import MASKED, DecodeBatch
from rl_dlm.rollout.buckets import Buckets, NoBuckets
from rl_dlm.rollout.cache import KVCache
from rl_dlm.rollout.compiled import compiled_denoise, lasting_cache, marked
from rl_dlm.rollout.passes import Body, plan_pass, prefill, share_first_refresh
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Follow, Request, Sampler
from rl_dlm.rollout.step import Window, chooses_before_drawing, denoise
from rl_dlm.rollout.unmasking import Draw, step_count


class BlockSampler(Sampler):
    """Unmasks each response block by block."""

    _keeps_cache = False
    _last_turn: tuple[DecodeBatch, dict[tuple[Key, int], int]] | None = None
    """The batch whose cache is kept, and where each episode's completion ended in it."""

    @property
    def steps_per_block(self) -> int:
        return self.config.steps_per_block or self.block_size

    @property
    def usual_width(self) -> int:
        """The most positions that a row runs in a step that does not run all of it."""
        if self.spec.block_causal:
            return 2 * self.block_size
        return (self.block_size if self.config.cache == "dual" else self.config.max_new_tokens) + self.spec.logit_shift

    def decode_turns(self, requests: Sequence[Request], group_size: int, follow: Follow | None) -> list[list[Rollout]]:
        """A block-causal episode keeps its row of the cache, so only `batch_size` of them are under way at once."""
        self._keeps_cache, size = follow is not None and self.spec.block_causal, self.config.batch_size
        size = (size - size % group_size or size) if self._keeps_cache else max(1, len(requests))
        turns = []
        for first in range(0, len(requests), size):
            try:
                turns += super().decode_turns(requests[first : first + size], group_size, follow)
            finally:
                self._last_turn = None
        while self._announce_pass(False):  # other ranks may have more turns, or longer ones
            self.model.token_logits(self.model.idle_states())
        return turns

    def _announce_pass(self, needed: bool = True) -> bool:
        """Tells the ranks that share the weights whether this one needs a pass. Returns whether any of them does."""
        return bool(self.max_over_ranks and self.max_over_ranks(int(needed)))

    def _new_batch(self, requests: Sequence[Request]) -> DecodeBatch:
        config, size = self.config, min(self.config.batch_size, len(requests))
        if self._last_turn and (cache := (earlier := self._last_turn[0]).cache) is not None:
            cache.lengthen(earlier.buckets.length(max(request.canvas_end for request in requests)))
            cache = marked(cache) if config.compile else cache
            return DecodeBatch(self.model, requests, self.block_size, earlier.buckets, cache)
        pads = config.compile or self.model.device.type != "cpu"
        buckets, cache = (Buckets if pads else NoBuckets)(size, self.usual_width), None
        if self.spec.block_causal or config.cache != "exact":
            length = buckets.length(max(request.canvas_end for request in requests))
            cache = (lasting_cache if config.compile else KVCache.allocate)(self.model, buckets.rows(size), length)
        return DecodeBatch(self.model, requests, self.block_size, buckets, cache)

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        batch = self._new_batch(requests)
        waiting = deque(range(len(requests)))
        finished: dict[int, Rollout] = {}
        while waiting or batch.live:
            free = batch.size - batch.live
            # A group starts together where it fits, so that its prompt is encoded once.
            if starting := min(len(waiting), free - free % group_size if group_size <= batch.size else free):
                self._start(batch, [waiting.popleft() for _ in range(starting)])
            self._denoise(batch)
            if len(done := self._close_blocks(batch)):
                finished |= self._finish(batch, done)
        rollouts = [finished[index] for index in range(len(requests))]
        if self._keeps_cache:
            ends = (len(rollout.prompt_ids) + len(rollout.completion_ids) for rollout in rollouts)
            self._last_turn = batch, {request.episode: end for request, end in zip(requests, ends, strict=True)}
        return rollouts

    def _start(self, batch: DecodeBatch, indices: list[int]) -> None:
        rows = batch.add(indices)
        if self._last_turn:  # what is new in the prompts joins the first step
            batch.take_over(*self._last_turn)
        elif self.spec.block_causal:
            sharded = self._announce_pass()
            states = prefill(self.model, batch, rows)
            if sharded:  # the other ranks count on one call of the body and one of the head
                self.model.token_logits(self.model.idle_states() if states is None else states)

    def _plan_pass(self, batch: DecodeBatch, active: np.ndarray) -> tuple[Body, np.ndarray]:
        return plan_pass(self.model, batch, self.config.cache, active)

    def _prepare(self, batch: DecodeBatch, width: int, active: np.ndarray) -> tuple[Body, Window]:
        """Plans a pass for the `width` positions from the open block on, in the live rows that are `active`."""
        self._announce_pass()
        body, origins = self._plan_pass(batch, active)
        rows, progress = np.flatnonzero(active), batch.progress[active]
        shape, slack = (batch.buckets.rows(batch.live), width), batch.tokens.shape[1] - 1
        positions, sources, noise = np.full(shape, slack), np.zeros(shape, np.int64), np.zeros((2, *shape), np.float32)
        wanted = progress["start"][:, None] + np.arange(width)
        is_open = wanted < progress["end"][:, None]
        positions[rows] = np.where(is_open, wanted, slack)
        generated = is_open & (progress["prompt_length"][:, None] <= wanted)
        shift = self.spec.logit_shift | (self.spec.first_token_from_prefix & (np.arange(width) == 0))
        sources[rows] = generated * (origins[rows, None] + wanted - shift).clip(min=0)
        for row, index in zip(rows, progress["request"], strict=True):
            noise[:, row] = batch.requests[index].rng.random((2, width), np.float32)
        at = batch.to_device(positions)
        return body, Window(at, batch.reveal_steps.gather(1, at) == MASKED, *map(batch.to_device, (sources, *noise)))

    def _head_rows(self, batch: DecodeBatch, window: Window, candidates: int) -> Tensor:
        return torch.arange(min(batch.buckets.tokens(candidates), window.masked.numel()), device=batch.device)

    def _reveal(self, batch: DecodeBatch, window: Window, drawn: Draw, chosen: Tensor) -> None:
        step = batch.by_row(batch.progress["step"])[:, None]
        revealed = (drawn.token, step, drawn.log_prob, drawn.entropy, drawn.confidence)
        for stored, new in zip(batch.records, revealed, strict=True):
            stored.scatter_(1, window.positions, torch.where(chosen, new, stored.gather(1, window.positions)))

    def _step(self, batch: DecodeBatch, body: Body, window: Window, counts: np.ndarray, masks: int) -> Tensor:
        """Runs a planned pass on a window with so many `masks`, and returns the [rows, window] places it reveals."""
        config = self.config
        # Each size is a CUDA graph of its own, and the number of masks changes in every step.
        masks = window.masked.numel() if config.compile else masks
        candidates = int(counts.sum()) if chooses_before_drawing(config) else masks
        drawn, chosen = (compiled_denoise if config.compile else denoise)(
            self.model, config, body, window, batch.by_row(counts), self._head_rows(batch, window, candidates)
        )
        self._reveal(batch, window, drawn, chosen)
        return chosen

    def _denoise(self, batch: DecodeBatch) -> None:
        """Makes a denoising step in each row whose block has masks. Only a threshold makes the host wait."""
        config, progress = self.config, batch.progress
        active = progress["masks"] > 0
        body, window = self._prepare(batch, self.block_size, active)
        counts = step_count(progress["end"] - progress["start"], self.steps_per_block, progress["block_step"])
        is_whole = progress["masks"] == progress["end"] - progress["start"]
        opening = is_whole & self.spec.first_token_from_prefix  # that step is not one of the block's own
        counts = np.minimum(np.where(opening, 1, counts), progress["masks"])
        chosen = self._step(batch, body, window, counts, int(progress["masks"].sum()))
        if config.cache != "exact":
            share_first_refresh(batch, config.cache)
        progress["masks"] -= counts if config.threshold is None else chosen.sum(1).cpu().numpy()[: batch.live]
        progress["step"] += active
        progress["block_step"] += active & ~opening

    def _close_blocks(self, batch: DecodeBatch) -> np.ndarray:
        """Moves rows whose block is whole on to the next, and returns those that are finished.

        Looking for a stop waits for the device. So without a threshold, where the host has no other reason to
        wait, a row with a short block sits out the remaining steps, and all blocks end together.
        """
        progress = batch.progress
        together = self.config.threshold is None
        rows = np.flatnonzero((progress["masks"] == 0) & (not together or not progress["masks"].any()))
        done = (progress["end"] == progress["canvas_end"])[rows]
        if (self.config.stop_at_eos or self.config.stop) and len(rows):
            done |= [self.has_stopped(ids, self.block_size) for ids in batch.responses(rows, progress["end"][rows])]
        batch.open_next_block(rows[~done])
        return rows[done]

    def _finish(self, batch: DecodeBatch, rows: np.ndarray) -> dict[int, Rollout]:
        """Takes these rows out of the batch, and returns their rollouts by request."""
        index = batch.to_device(rows)
        records = (stored[index].tolist() for stored in batch.records)
        finished = {}
        for state, *record in zip(batch.progress[rows], *records, strict=True):
            request = batch.requests[state["request"]]
            ids, steps, log_probs, *more = (values[len(request.prompt_ids) : state["end"]] for values in record)
            rollout = self.make_rollout(request, ids, steps, log_probs, int(state["step"]), *more)
            finished[int(state["request"])] = replace(rollout, reused=int(state["reused"]))
        batch.remove(rows, self._keeps_cache)
        return finished
