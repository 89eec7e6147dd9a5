"""DiffusionGemma's sampler: each step accepts some draws, and gives all other positions fresh uniform noise.

It keeps the likeliest tokens of a canvas's last step, as transformers does. For training it keeps that step's draws
instead, since an argmax has no gradient, and records every step, since the response alone cannot rebuild them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.scorer import LOGITS_PER_CALL
from rl_dlm.methods.uniform.conditioning import mean_embeddings, to_host
from rl_dlm.methods.uniform.config import UniformSampling
from rl_dlm.methods.uniform.prefix import Prefix
from rl_dlm.models.transfers import upload
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request, Sampler
from rl_dlm.rollout.unmasking import draw


@dataclass(frozen=True, kw_only=True, eq=False)
class RecordedRollout(Rollout):
    """A rollout with every denoising step of every canvas."""

    canvases: np.ndarray = field(repr=False)  # [steps]: the canvas of each
    temperatures: np.ndarray = field(repr=False)  # [steps]
    inputs: np.ndarray = field(repr=False)  # [steps, canvas]
    signals: np.ndarray = field(repr=False)  # [steps, canvas, width], or of width 0 without self-conditioning
    drawn: np.ndarray = field(repr=False)  # [steps, canvas]
    drawn_log_probs: np.ndarray = field(repr=False)  # [steps, canvas]
    accepted: np.ndarray = field(repr=False)  # [steps, canvas]
    stop_at_eos: bool = True


class Prediction(NamedTuple):
    """What a step's pass gives, each as [rows, canvas]."""

    drawn: np.ndarray
    drawn_log_probs: np.ndarray
    drawn_entropies: np.ndarray
    likeliest: np.ndarray
    likeliest_log_probs: np.ndarray
    entropies: np.ndarray
    """At the step's own temperature. `sampling.temperature` and the filters change only what is drawn."""


@dataclass
class Progress:
    """One request's response so far."""

    request: Request
    ids: list[int] = field(default_factory=list)
    reveal_steps: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    passes: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    """For training, the fields of `RecordedRollout` in each step."""


class UniformSampler(Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.rule = cast(UniformSampling, self.config.method)

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        size = self.config.batch_size
        batches = (requests[first : first + size] for first in range(0, len(requests), size))
        return [rollout for batch in batches for rollout in self._decode_batch(batch)]

    def _decode_batch(self, requests: Sequence[Request]) -> list[Rollout]:
        live = everyone = list(map(Progress, requests))
        prefix = Prefix.of(self.model, [request.prompt_ids for request in requests])
        while True:
            self._denoise_canvas(prefix, live)
            going_on = [row for row, each in enumerate(live) if not self._is_finished(each)]
            if not (live := [live[row] for row in going_on]):
                return list(map(self._rollout, everyone))
            finished = np.array([each.ids[-self.block_size :] for each in live])
            prefix = prefix.rows(np.array(going_on)).extended(upload(finished, self.model.device))

    def _is_finished(self, each: Progress) -> bool:
        stopped = self.has_stopped(each.ids, self.block_size)
        return stopped or len(each.request.prompt_ids) + len(each.ids) >= each.request.canvas_end

    def _noise(self, rows: Sequence[Progress]) -> np.ndarray:
        return np.stack([each.request.rng.integers(self.spec.noise_tokens or 0, size=self.block_size) for each in rows])

    def _denoise_canvas(self, prefix: Prefix, rows: Sequence[Progress]) -> None:
        """Adds a canvas to each row. One that is stable and confident leaves the batch early."""
        rule, canvas, signal = self.rule, self._noise(rows), None
        likeliest, since = np.full_like(canvas, -1), np.zeros_like(canvas)  # the step since which each has held
        for step in range(rule.max_denoising_steps):
            token_noise, order_noise = np.stack(
                [e.request.rng.random((2, self.block_size), np.float32) for e in rows], 1
            )
            states = prefix.canvas_states(upload(canvas, self.model.device), signal)
            found, next_signal = self._predict(states, token_noise, rule.temperature(step))
            likeliest, since = found.likeliest, np.where(found.likeliest == likeliest, since, step)
            ends = (step - since.max(1) >= rule.stability_threshold) & (
                found.entropies.mean(1) < rule.confidence_threshold
            )
            ends |= step + 1 == rule.max_denoising_steps
            accepted = self._accepted(found.entropies, order_noise, step) | ends[:, None]
            if self.grouped:
                self._record(rows, step, canvas, signal, found, accepted)
            for row in np.flatnonzero(ends).tolist():
                self._close(rows[row], Prediction(*(each[row] for each in found)), since[row], step + 1)
            if not len(staying := np.flatnonzero(~ends)):
                return
            rows, likeliest, since = [rows[row] for row in staying.tolist()], likeliest[staying], since[staying]
            canvas, prefix = np.where(accepted[staying], found.drawn[staying], self._noise(rows)), prefix.rows(staying)
            signal = None if next_signal is None else next_signal[upload(staying, self.model.device)]

    def _predict(self, states: Tensor, uniform: np.ndarray, temperature: float) -> tuple[Prediction, Tensor | None]:
        """Runs the head in slices. Also returns the next step's [rows, canvas, width] signal, if there is to be one."""
        size, columns, signals = LOGITS_PER_CALL // (self.spec.noise_tokens or 1) + 1, [], []
        for part, numbers in zip(states.split(size), upload(uniform.ravel(), states.device).split(size), strict=True):
            logits = self.model.token_logits(part) / temperature
            drawn, probabilities = draw(logits, numbers, self.config), logits.softmax(-1)
            top, entropies = probabilities.max(-1), torch.special.entr(probabilities).sum(-1)
            columns.append((drawn.token, drawn.log_prob, drawn.entropy, top.indices, top.values.log(), entropies))
            signals += [mean_embeddings(self.model, probabilities)] if self.rule.self_conditioning else []
        found = Prediction(*(torch.cat(each).view(uniform.shape).cpu().numpy() for each in zip(*columns, strict=True)))
        return found, torch.cat(signals).unflatten(0, uniform.shape) if signals else None

    def _accepted(self, entropies: np.ndarray, order_noise: np.ndarray, step: int) -> np.ndarray:
        if self.rule.acceptance == "random":
            return order_noise.argsort(1).argsort(1) < ceil(
                self.block_size * (step + 1) / self.rule.max_denoising_steps
            )
        order = entropies.argsort(1, kind="stable")
        rising = np.take_along_axis(entropies, order, 1)
        return np.take_along_axis(rising.cumsum(1) - rising <= self.rule.entropy_bound, order.argsort(1), 1)

    def _record(
        self,
        rows: Sequence[Progress],
        step: int,
        canvas: np.ndarray,
        signal: Tensor | None,
        found: Prediction,
        accepted: np.ndarray,
    ) -> None:
        width = self.model.backbone.config.hidden_size * self.rule.self_conditioning
        signals = to_host(torch.zeros(*canvas.shape, width, dtype=self.model.dtype) if signal is None else signal)
        by_row = {"inputs": canvas, "signals": signals, "accepted": accepted}
        by_row |= {"drawn": found.drawn, "drawn_log_probs": found.drawn_log_probs}
        temperature = self.rule.temperature(step) * self.config.temperature
        for row, each in enumerate(rows):
            own = {"canvases": len(each.ids) // self.block_size, "temperatures": temperature}
            each.steps.append(own | {name: values[row] for name, values in by_row.items()})

    def _close(self, each: Progress, found: Prediction, since: np.ndarray, steps: int) -> None:
        """A token counts as revealed in the step from which it was the likeliest, or else in the last."""
        ids, log_probs = found[:2] if self.grouped else (found.likeliest, found.likeliest_log_probs)
        each.ids += ids.tolist()
        each.log_probs += log_probs.tolist()
        each.entropies += found.drawn_entropies.tolist()
        each.reveal_steps += (each.passes + np.where(ids == found.likeliest, since, steps - 1)).tolist()
        each.passes += steps

    def _rollout(self, each: Progress) -> Rollout:
        rollout = self.make_rollout(
            each.request, each.ids, each.reveal_steps, each.log_probs, each.passes, each.entropies
        )
        # Each canvas but the last is run once more, as clean text.
        rollout = replace(rollout, extra_passes=len(each.ids) // self.block_size - 1)
        if not each.steps:
            return rollout
        record: dict[str, Any] = {name: np.array([step[name] for step in each.steps]) for name in each.steps[0]}
        return RecordedRollout(**vars(rollout), **record, stop_at_eos=self.config.stop_at_eos)

    @property
    def steps_to_next_block(self) -> int:
        return 1

    def with_largest_record(self, rollout: Rollout) -> Rollout:
        canvases = np.arange(len(rollout.response_ids) // self.block_size).repeat(self.rule.max_denoising_steps)
        zeros = np.zeros((len(canvases), self.block_size), int)
        record = {"canvases": canvases, "temperatures": np.ones(len(canvases)), "accepted": zeros == 0}
        return RecordedRollout(
            **vars(rollout),
            **record,
            inputs=zeros,
            signals=np.zeros((*zeros.shape, 0)),
            drawn=zeros,
            drawn_log_probs=zeros,
        )
