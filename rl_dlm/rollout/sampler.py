"""Batched blockwise sampling. Rows advance on their own, and waiting prompts take the places of finished ones."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key, generator
from rl_dlm.rollout.batch import MASKED, Batch, Request
from rl_dlm.rollout.config import SamplingConfig, block_size_for, check_sampling
from rl_dlm.rollout.passes import prefill, run_body
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.unmasking import BLIND_ORDERS, Draw, draw, highest, step_count, with_threshold


class Window(NamedTuple):
    """The positions that a step may fill, as [rows, window] tensors, and the pass that predicts them."""

    rows: Tensor
    positions: Tensor
    token_noise: Tensor
    order_noise: Tensor
    states: Tensor  # [tokens, width]
    origins: Tensor  # [rows]: where among the states a row's position 0 is predicted


class Sampler:
    """`most` gives the largest of a number over the ranks that must run the same passes, if there are such ranks."""

    def __init__(self, model: DiffusionLM, config: SamplingConfig, most: Callable[[int], int] = int) -> None:
        check_sampling(config, model.spec, model.is_encoder)
        self.model, self.spec, self.config, self.most = model, model.spec, config, most
        self.block_size = block_size_for(model.spec, config.block_size)
        self.steps = config.steps_per_block or self.block_size

    @torch.no_grad()
    def sample(self, prompts: Sequence[list[int]], keys: Sequence[Key], samples: int) -> list[Rollout]:
        requests = self.requests(prompts, keys, samples)
        with self.model.without_dropout():
            rollouts = self._decode(requests, samples) if requests else []
            while self.most(0):
                self._idle_pass()
        return rollouts

    def requests(self, prompts: Sequence[list[int]], keys: Sequence[Key], samples: int) -> list[Request]:
        return [
            Request(prompt, self.canvas_end(len(prompt)), key, sample, generator("rollout", key, sample))
            for prompt, key in zip(prompts, keys, strict=True)
            for sample in range(samples)
        ]

    def _idle_pass(self) -> None:
        self.model.token_logits(self.model.padded_states(torch.tensor([[0]], device=self.model.device))[0])

    def canvas_end(self, prompt_length: int) -> int:
        end = prompt_length + self.config.max_new_tokens
        if self.spec.block_causal:
            end = self.spec.block_end(prompt_length, self.block_size, end - 1)
        self.model.check_length(end)
        return end

    def _decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        batch = Batch(self.model, requests, min(self.config.batch_size, len(requests)), self.block_size)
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
        return [finished[index] for index in range(len(requests))]

    def _start(self, batch: Batch, indices: list[int]) -> None:
        rows = batch.add(indices)
        if self.spec.block_causal:
            self.most(1)
            states = prefill(self.model, batch, rows)
            # Under `most`, every pass is one call of the body and one of the head.
            if self.most is not int:
                idle = torch.tensor([[0]], device=batch.device)
                self.model.token_logits((self.model.padded_states(idle)[0] if states is None else states)[:1])

    def _forward(self, batch: Batch, width: int) -> Window:
        """One pass, for the `width` positions from each row's open block on."""
        self.most(1)
        states, origins = run_body(self.model, batch, self.config.cache)
        progress = batch.progress
        positions = np.minimum(progress["start"][:, None] + np.arange(width), batch.tokens.shape[1] - 1)
        rows = torch.arange(batch.live, device=batch.device)[:, None].expand(-1, width)
        noise = [batch.requests[index].rng.random((2, width), np.float32) for index in progress["request"]]
        token_noise, order_noise = batch.to_device(np.stack(noise, axis=1))
        shifted = batch.to_device(origins - self.spec.logit_shift)
        return Window(rows, batch.to_device(positions), token_noise, order_noise, states, shifted)

    def _draw(self, window: Window, candidates: Tensor, size: int) -> Draw:
        """[rows, window] draws. The head runs on the `size` candidates alone."""
        row, column = torch.nonzero_static(candidates, size=size).unbind(1)
        states = window.states[window.origins[row] + window.positions[row, column]]
        drawn = draw(self.model.token_logits(states, widened=False), window.token_noise[row, column], self.config)
        return Draw(*(values.new_zeros(candidates.shape).index_put_((row, column), values) for values in drawn))

    def _forced(self, window: Window, masked: Tensor) -> Tensor:
        """With the shift, a block's first token comes from the block before, and is revealed first."""
        return (
            masked & (window.positions == window.positions[:, :1]) & (self.spec.block_causal and self.spec.logit_shift)
        )

    def _blind_priority(self, window: Window) -> Tensor:
        return window.order_noise if self.config.order == "random" else -window.positions.float()

    def _reveal(self, batch: Batch, window: Window, drawn: Draw, chosen: Tensor) -> None:
        at, step = (window.rows, window.positions), batch.to_device(batch.progress["step"][:, None])
        for stored, new in ((batch.tokens, drawn.token), (batch.log_probs, drawn.log_prob), (batch.reveal_steps, step)):
            stored[at] = torch.where(chosen, new, stored[at])
        batch.progress["step"] += 1

    def _denoise(self, batch: Batch) -> None:
        """One step of every live row. Only a threshold makes the host wait, to learn how much was revealed."""
        config, progress = self.config, batch.progress
        window = self._forward(batch, self.block_size)
        masked = batch.reveal_steps[window.rows, window.positions] == MASKED
        forced = self._forced(window, masked)
        counts = step_count(progress["end"] - progress["start"], self.steps, progress["block_step"])
        counts = np.minimum(counts, progress["masks"])

        def choose(priority: Tensor) -> Tensor:
            return highest(priority.masked_fill(forced, torch.inf), masked, batch.to_device(counts))

        if config.order in BLIND_ORDERS and config.threshold is None:
            chosen = choose(self._blind_priority(window))
            drawn = self._draw(window, chosen, int(counts.sum()))
        else:
            drawn = self._draw(window, masked, int(progress["masks"].sum()))
            chosen = choose(self._blind_priority(window) if config.order in BLIND_ORDERS else drawn.priority)
        if config.threshold is not None:
            chosen = with_threshold(chosen, masked & (drawn.confidence > config.threshold) | forced)
            counts = chosen.sum(1).cpu().numpy()
        self._reveal(batch, window, drawn, chosen)
        progress["masks"] -= counts
        progress["block_step"] += 1

    def _close_blocks(self, batch: Batch) -> np.ndarray:
        """Moves rows whose block is whole on to the next, and returns those that are finished."""
        progress = batch.progress
        rows = np.flatnonzero(progress["masks"] == 0)
        done = (progress["end"] == progress["canvas_end"])[rows]
        if self.config.stop_at_eos and len(rows):
            tokens = batch.tokens[batch.to_device(rows)].cpu().numpy()
            generated = np.arange(tokens.shape[1]) >= progress["prompt_length"][rows, None]
            done |= (np.isin(tokens, self.spec.stop_ids) & generated).any(1)
        batch.open_next_block(rows[~done])
        return rows[done]

    def _finish(self, batch: Batch, rows: np.ndarray) -> dict[int, Rollout]:
        """Takes these rows out of the batch, and returns their rollouts by request."""
        index = batch.to_device(rows)
        records = (stored[index].tolist() for stored in (batch.tokens, batch.reveal_steps, batch.log_probs))
        finished = {}
        for state, *record in zip(batch.progress[rows], *records, strict=True):
            request = batch.requests[state["request"]]
            ids, steps, log_probs = (values[len(request.prompt_ids) : state["end"]] for values in record)
            finished[int(state["request"])] = self._rollout(request, ids, steps, log_probs, passes=int(state["step"]))
        batch.remove(rows)
        return finished

    def _rollout(
        self, request: Request, ids: list[int], steps: list[int], log_probs: list[float], **cost: Any
    ) -> Rollout:
        if not np.isfinite(log_probs).all():
            raise UserError("The model's logits are not finite. Check its weights, or lower training.learning_rate.")
        completion = ids[: self.config.max_new_tokens]
        stops = [index for index, token in enumerate(completion) if token in self.spec.stop_ids]
        stopped = bool(stops) and self.config.stop_at_eos
        if stopped:
            completion = completion[: stops[0] + 1]
        tokenizer = self.model.tokenizer
        words = completion[:-1] if stopped else completion
        return Rollout(
            prompt_ids=list(request.prompt_ids),
            completion_ids=completion,
            text="" if tokenizer is None else tokenizer.decode(words, skip_special_tokens=True),
            truncated=not stopped,
            response_ids=ids,
            reveal_steps=steps,
            log_probs=log_probs,
            block_size=self.block_size,
            canvas_length=request.canvas_end - len(request.prompt_ids),
            **cost,
        )
