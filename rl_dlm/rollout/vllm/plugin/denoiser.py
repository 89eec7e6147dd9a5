"""vLLM's sampler for a block-causal model, with the built-in worker's rules and random streams.

A block travels as draft tokens. A denoising pass rejects them all, and the pass over the finished block accepts them.
"""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.randomness import generator
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.unmasking import draw, highest, step_count, with_threshold
from rl_dlm.rollout.vllm.plugin.worker import LEDGER
from rl_dlm.rollout.vllm.protocol import ARGUMENT, RULES, TAIL, Extras


class Canvas:
    """A request's open block. `resumed` says that vLLM had set it aside after its first block."""

    def __init__(self, spec: DiffusionSpec, params: Any, resumed: bool) -> None:
        extra = params.extra_args or {}
        extras = Extras.model_validate_json(extra.get(ARGUMENT, "{}"))
        self.spec, self.size = spec, spec.block_size or 1
        filters = {"top_p": params.top_p, "top_k": params.top_k if params.top_k > 0 else None}
        rules = extras.model_dump(include=RULES)
        self.config = BaseSamplingConfig(temperature=params.temperature, **filters, **rules)
        self.rng = generator("rollout", extras.key, extras.sample) if extras.key else np.random.default_rng()
        self.record: dict[str, Any] = {
            "ids": [],
            "steps": [],
            "log_probs": [],
            "entropies": [],
            "passes": 0,
            "versions": [],
        }
        if extras.tag:
            self.record = LEDGER.records.setdefault(extras.tag, self.record)
        self.step = max(self.record["steps"], default=-1) + 1
        self.previous: Tensor | None = None  # [vocab]: with the shift, the logits of this block's first token
        self.open([] if resumed else extra.get(TAIL, []))

    def open(self, given: Sequence[int]) -> None:
        self.given, self.block_step = len(given), 0
        self.ids = np.array([*given, *[self.spec.mask_id] * (self.size - len(given))])
        self.masked = np.arange(self.size) >= len(given)
        self.steps, (self.log_probs, self.entropies) = np.zeros(self.size, np.int64), np.zeros((2, self.size))

    def commit(self, last_logits: Tensor) -> None:
        for name in ("ids", "steps", "log_probs", "entropies"):
            self.record[name] += getattr(self, name)[self.given :].tolist()
        self.record["versions"].append(LEDGER.version)
        self.previous = last_logits.to("cpu", copy=True) if self.spec.logit_shift else None
        self.open([])


def denoise(canvases: Sequence[Canvas], logits: Tensor) -> None:
    """Makes one step for canvases of one config, from their [rows, block, vocab] logits."""
    config, spec, size = canvases[0].config, canvases[0].spec, canvases[0].size
    masked = torch.from_numpy(np.stack([canvas.masked for canvas in canvases])).to(logits.device)
    noise = np.stack([canvas.rng.random((2, size), np.float32) for canvas in canvases], axis=1)
    token_noise, order_noise = torch.from_numpy(noise).to(logits.device)
    places = torch.arange(size, device=logits.device).expand_as(masked)
    forced = masked & (places == 0) & spec.logit_shift
    if spec.logit_shift:
        before = [
            row[0] if canvas.previous is None else canvas.previous.to(row)
            for canvas, row in zip(canvases, logits, strict=True)
        ]
        logits = torch.cat([torch.stack(before)[:, None], logits[:, :-1]], dim=1)
    logits = logits.flatten(0, 1).float()
    logits[:, spec.mask_id] = -torch.inf
    token, log_prob, _, confidence, priority, entropy = (
        values.view_as(masked) for values in draw(logits, token_noise.flatten(), config, order_noise.flatten())
    )
    priority = {"random": order_noise, "left_to_right": -places.float()}.get(str(config.order), priority)
    counts = step_count(np.array(size), config.steps_per_block or size, np.array([c.block_step for c in canvases]))
    chosen = highest(priority.masked_fill(forced, torch.inf), masked, torch.from_numpy(counts).to(logits.device))
    if config.threshold is not None:
        chosen = with_threshold(chosen, masked & (confidence > config.threshold) | forced)
    alone = forced.any(1, keepdim=True) & spec.first_token_from_prefix  # that step is not one of the block's own
    chosen = torch.where(alone, forced, chosen)
    for canvas, where, ids, log_probs, entropies in zip(
        canvases, *(t.cpu().numpy() for t in (chosen, token, log_prob, entropy)), strict=True
    ):
        canvas.ids[where], canvas.log_probs[where], canvas.steps[where] = ids[where], log_probs[where], canvas.step
        canvas.entropies[where] = entropies[where]
        canvas.step += 1
        canvas.block_step += not (spec.first_token_from_prefix and canvas.masked[0])
        canvas.masked &= ~where


class Denoiser:
    penalties_state = SimpleNamespace(output_bin_counts=None)

    def __init__(self, stock: Any, canvases: dict[int, Canvas], size: int) -> None:
        self.sampling_states, self.req_states = stock.sampling_states, stock.req_states
        self.canvases, self.size = canvases, size

    def add_request(self, slot: int, params: Any) -> None:
        """Does nothing, since the model state has already made the request's canvas."""

    def apply_staged_writes(self) -> None:
        """Does nothing, since the canvases live on the host."""

    def __call__(self, logits: Tensor, batch: Any) -> SamplerOutput:
        count, size = batch.num_reqs, self.size
        slots, starts = batch.idx_mapping_np[:count].tolist(), batch.cu_num_logits_np[: count + 1]
        sampled, accepted, rejected = (
            np.zeros((count, size), np.int32),
            np.zeros(count, np.int32),
            np.zeros(count, np.int32),
        )
        groups = defaultdict(list)
        for row in np.flatnonzero(np.diff(starts) == size) if batch.num_draft_tokens else ():
            canvas = self.canvases[slots[row]]
            canvas.record["passes"] += 1
            if canvas.masked.any():
                rejected[row] = size
                groups[canvas.config].append(row)
            else:
                sampled[row], accepted[row] = canvas.ids, size
                canvas.commit(logits[starts[row + 1] - 1])
        for rows in groups.values():
            denoise([self.canvases[slots[row]] for row in rows], logits[starts[rows][:, None] + np.arange(size)])
        drafts = self.req_states.draft_tokens
        if live := [slot for slot in slots if slot in self.canvases]:
            drafts[live, :size] = torch.from_numpy(np.stack([self.canvases[slot].ids for slot in live])).to(drafts)
        tokens, num_sampled, num_rejected = (
            torch.from_numpy(a).to(drafts.device) for a in (sampled, accepted, rejected)
        )
        return SamplerOutput(tokens, None, None, num_sampled, num_rejected)
