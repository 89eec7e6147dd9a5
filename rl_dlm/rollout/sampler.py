"""Batched blockwise sampling. Rows advance on their own, and waiting prompts take the places of finished ones."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key, generator
from rl_dlm.rollout.batch import MASKED, Batch, Request
from rl_dlm.rollout.config import SamplingConfig, block_size_for, check_sampling
from rl_dlm.rollout.passes import prefill, run_body
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.unmasking import BLIND_ORDERS, draw, highest, step_count, with_threshold


def generate(
    model: DiffusionLM, prompts: Sequence[Prompt], config: SamplingConfig | None = None, samples: int = 1, seed: int = 0
) -> list[Rollout]:
    """`samples` rollouts for each prompt (a string, a chat or a list of ids), flat and prompt-major."""
    if samples < 1:
        raise UserError(f"samples is {samples}. Ask for at least 1.")
    prompt_ids = encode_prompts(model.tokenizer, prompts)
    keys = [(seed, 0, index) for index in range(len(prompt_ids))]
    return Sampler(model, config or SamplingConfig()).sample(prompt_ids, keys, samples)


class Sampler:
    """`most` gives the largest of a number over the ranks that must run the same passes, if there are such ranks."""

    def __init__(self, model: DiffusionLM, config: SamplingConfig, most: Callable[[int], int] = int) -> None:
        check_sampling(config, model.spec, model.is_encoder)
        self.model, self.spec, self.config, self.most = model, model.spec, config, most
        self.block_size = block_size_for(model.spec, config.block_size)
        self.steps = config.steps_per_block or self.block_size

    @torch.no_grad()
    def sample(self, prompts: Sequence[list[int]], keys: Sequence[Key], samples: int) -> list[Rollout]:
        requests = [
            Request(prompt, self.canvas_end(len(prompt)), generator("rollout", key, sample))
            for prompt, key in zip(prompts, keys, strict=True)
            for sample in range(samples)
        ]
        with self.model.without_dropout():
            rollouts = self._decode(requests, samples) if requests else []
            while self.most(0):
                self.model.token_logits(self.model.padded_states(torch.tensor([[0]], device=self.model.device))[0])
        return rollouts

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
            finished |= self._close_blocks(batch)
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

    def _denoise(self, batch: Batch) -> None:
        """One step of every live row. Only a threshold makes the host wait, to learn how much was revealed."""
        config, progress = self.config, batch.progress
        self.most(1)
        states, origins = run_body(self.model, batch, config.cache)

        offsets = np.arange(self.block_size)
        positions = batch.to_device(progress["start"][:, None] + offsets)  # [rows, block]
        rows = torch.arange(batch.live, device=batch.device)[:, None].expand_as(positions)
        masked = batch.reveal_steps[rows, positions] == MASKED
        counts = step_count(progress["end"] - progress["start"], self.steps, progress["block_step"])
        counts = np.minimum(counts, progress["masks"])
        count = batch.to_device(counts)
        noise = [batch.requests[index].rng.random((2, self.block_size), np.float32) for index in progress["request"]]
        token_noise, order_noise = batch.to_device(np.stack(noise, axis=1))
        # With the shift, a block's first token comes from the block before, and only this pass has that state.
        forced = masked & (positions == positions[:, :1]) & (self.spec.block_causal and self.spec.logit_shift)

        def choose(priority: Tensor) -> Tensor:
            return highest(priority.masked_fill(forced, torch.inf), masked, count)

        blind = config.order in BLIND_ORDERS
        candidates, size = masked, progress["masks"].sum()
        if blind:
            chosen = choose(order_noise if config.order == "random" else -positions.float())
            if config.threshold is None:
                candidates, size = chosen, counts.sum()
        row, column = torch.nonzero_static(candidates, size=int(size)).unbind(1)
        sources = batch.to_device(origins - self.spec.logit_shift)[row] + positions[row, column]
        drawn = draw(self.model.token_logits(states[sources]), token_noise[row, column], config)
        token, log_prob, confidence, priority = (
            values.new_zeros(positions.shape).index_put_((row, column), values) for values in drawn
        )
        if not blind:
            chosen = choose(priority)
        if config.threshold is not None:
            chosen = with_threshold(chosen, masked & (confidence > config.threshold) | forced)
            counts = chosen.sum(1).cpu().numpy()

        step = batch.to_device(progress["step"][:, None])
        for stored, new in ((batch.tokens, token), (batch.log_probs, log_prob), (batch.reveal_steps, step)):
            stored[rows, positions] = torch.where(chosen, new, stored[rows, positions])
        progress["masks"] -= counts
        progress["block_step"] += 1
        progress["step"] += 1

    def _close_blocks(self, batch: Batch) -> dict[int, Rollout]:
        """Moves rows whose block is whole on to the next, and returns those that are finished, by request."""
        progress = batch.progress
        rows = np.flatnonzero(progress["masks"] == 0)
        done = (progress["end"] == progress["canvas_end"])[rows]
        if self.config.stop_at_eos and len(rows):
            tokens = batch.tokens[batch.to_device(rows)].cpu().numpy()
            generated = np.arange(tokens.shape[1]) >= progress["prompt_length"][rows, None]
            done |= (np.isin(tokens, self.spec.stop_ids) & generated).any(1)
        batch.open_next_block(rows[~done])
        if not done.any():
            return {}
        rows = rows[done]
        index = batch.to_device(rows)
        records = (stored[index].tolist() for stored in (batch.tokens, batch.reveal_steps, batch.log_probs))
        finished = {}
        for state, *record in zip(progress[rows], *records, strict=True):
            request = batch.requests[state["request"]]
            response = (values[len(request.prompt_ids) : state["end"]] for values in record)
            finished[int(state["request"])] = self._rollout(request, *response)
        batch.remove(rows)
        return finished

    def _rollout(self, request: Request, ids: list[int], steps: list[int], log_probs: list[float]) -> Rollout:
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
        )
