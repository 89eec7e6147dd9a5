"""ConThenDisc and ConWithinDisc (Uziel et al., 2026): unmasking under a latent, which may be drawn again midway."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.methods.crocodil.config import LatentConfig
from rl_dlm.methods.crocodil.guide import Guide, says_something
from rl_dlm.methods.crocodil.prior import Prior
from rl_dlm.methods.crocodil.scorer import guided_states
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import SUBMODULE_NAME
from rl_dlm.randomness import generator
from rl_dlm.rollout.batch import DecodeBatch
from rl_dlm.rollout.block_sampler import BlockSampler
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.passes import Body
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request


def _weights(module: nn.Module) -> int:
    """Counts the multiply-adds for one position: every parameter but the embedding tables, and a head once."""
    return sum(
        parameter.numel()
        for name, layer in module.named_modules()
        if not isinstance(layer, nn.Embedding) and SUBMODULE_NAME not in name
        for parameter in layer.parameters(recurse=False)
    )


@dataclass(frozen=True, kw_only=True)
class GuidedRollout(Rollout):
    prefix: np.ndarray = field(compare=False, repr=False)
    """The [registers, width] embeddings of the latent that guided it."""


class GuidedSampler(BlockSampler):
    """Unmasks under latents, whose embeddings a subclass puts in `prefixes` before a row's first pass."""

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        self.prefixes: dict[int, Tensor] = {}  # by request
        self.work = np.zeros(len(requests))  # multiply-adds outside the demasker
        return super().decode(requests, group_size)

    def _plan_pass(self, batch: DecodeBatch, active: np.ndarray) -> tuple[Body, np.ndarray]:
        lengths = batch.progress["canvas_end"]
        ids = batch.tokens[: batch.live, : lengths.max()]
        prefixes = [self.prefixes[index] for index in batch.progress["request"]]

        def body(model: DiffusionLM, needed: Tensor) -> Tensor:
            return guided_states(model, ids, lengths, prefixes).flatten(0, 1)[needed]

        return body, np.arange(len(ids)) * ids.shape[1]

    def _finish(self, batch: DecodeBatch, rows: np.ndarray) -> dict[int, Rollout]:
        finished: dict[int, Rollout] = {}
        for index, rollout in super()._finish(batch, rows).items():
            prefix, length = self.prefixes.pop(index), batch.requests[index].canvas_end
            positions = 0 if Guide.of(self.model).settings["spans"] else rollout.passes * len(prefix)
            extra = (self.work[index] / self._demasker_weights + positions) / length
            charged = replace(rollout, extra_passes=float(extra))
            finished[index] = GuidedRollout(**vars(charged), prefix=prefix.float().cpu().numpy())
        return finished

    @cached_property
    def _demasker_weights(self) -> int:
        return _weights(self.model.backbone)


class Decoder(GuidedSampler):
    """Unmasks under given [texts, registers, latent] latents."""

    def __init__(self, model: DiffusionLM, config: BaseSamplingConfig, latents: Tensor) -> None:
        super().__init__(model, config)
        self.latents = latents

    def _start(self, batch: DecodeBatch, indices: list[int]) -> None:
        super()._start(batch, indices)
        self.prefixes |= zip(indices, Guide.of(self.model).prefix(self.latents[indices]), strict=True)


class LatentSampler(GuidedSampler):
    """Unmasks under latents that it draws from the prior. A group that will be compared gets one latent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spec.block_causal:
            raise UserError("sampling.latent needs a bidirectional model, and this one is block-causal.")
        self.latent = cast(LatentConfig, self.config.method)
        steps = self.steps_per_block * math.ceil(self.config.max_new_tokens / self.block_size)
        if max(self.latent.refresh_after, default=0) >= steps:
            raise UserError(f"sampling.latent.refresh_after must be below the {steps} denoising steps. Lower it.")

    @cached_property
    def _prior(self) -> Prior:
        return Guide.of(self.model).current_prior()

    def _denoise(self, batch: DecodeBatch) -> None:
        rows = np.flatnonzero(
            np.isin(batch.progress["step"], (0, *self.latent.refresh_after)) & (batch.progress["masks"] > 0)
        )
        if len(rows):
            self._draw_latents(batch, rows)
        super()._denoise(batch)

    def _draw_latents(self, batch: DecodeBatch, rows: np.ndarray) -> None:
        guide, prior, states = Guide.of(self.model), self._prior, batch.progress[rows]
        texts = [
            ids[: state["canvas_end"]]
            for ids, state in zip(batch.tokens[batch.to_device(rows)].tolist(), states, strict=True)
        ]
        noise = []
        for state in states:
            request = batch.requests[state["request"]]
            rng = generator("method", request.key, 0 if self.grouped else request.sample)
            draws = 1 + sum(step <= state["step"] for step in self.latent.refresh_after)
            noise.append(rng.standard_normal((draws, *prior.mean.shape), np.float32)[-1])
        latents = prior.sample(
            guide.conditions(self.model, texts), batch.to_device(np.stack(noise)), self.latent.prior_steps
        )
        self.prefixes |= zip(states["request"].tolist(), guide.prefix(latents), strict=True)
        encoded = np.array([says_something(self.model, ids) * (len(ids) + len(guide.slots)) for ids in texts])
        self.work[states["request"]] += self.latent.prior_steps * _weights(prior) + encoded * _weights(guide.encoder)
