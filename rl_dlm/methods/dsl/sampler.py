"""DSL's samplers: all response positions move together, and tokens are picked only at the end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import LOGITS_PER_CALL
from rl_dlm.methods.dsl.channel import ancestral_grid, snr_grid
from rl_dlm.methods.dsl.config import SdeConfig
from rl_dlm.methods.dsl.converter import Converter
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Request, Sampler
from rl_dlm.rollout.unmasking import Draw, draw

Denoiser = Callable[[Tensor], Tensor]
Noise = Callable[[], Tensor]
_HEUN_ETA = ((9, 0.1), (17, 0.05), (33, 0.01))


def eta_of(config: SdeConfig) -> float:
    if config.eta is not None:
        return config.eta
    if config.solver != "heun":
        return 1.0
    return next((eta for passes, eta in _HEUN_ETA if config.passes <= passes), 0.005)


def grid_of(config: SdeConfig, converter: Converter) -> np.ndarray:
    steps = (config.passes - 1) // (2 if config.solver == "heun" else 1)
    return converter.snr_scale * (ancestral_grid if config.solver == "ancestral" else snr_grid)(steps)


def euler(denoise: Denoiser, z: Tensor, grid: Sequence[float], eta: float, noise: Noise) -> list[Tensor]:
    """Runs Euler's method, and returns every state. Each step is Gaussian: N(z + dg F(z), eta^2 dg)."""
    path = [z]
    for low, high in pairwise(grid):
        path.append(path[-1] + (high - low) * denoise(path[-1]) + eta * (high - low) ** 0.5 * noise())
    return path


def heun(denoise: Denoiser, z: Tensor, grid: Sequence[float], eta: float, noise: Noise) -> Tensor:
    """Runs Heun's method on y = z / g, written in z, and returns the last state."""
    for low, high in pairwise(grid):
        step = high - low
        kick, first = eta * step**0.5 * noise(), denoise(z)
        predicted = high / low * (z + (first - z / low) * step + kick)
        z = z + step * (first + denoise(predicted)) / 2 + kick
    return z


def soft_states(model: DiffusionLM, prompts: Sequence[ArrayLike], z: Sequence[Tensor], sharpness: float) -> Tensor:
    """Runs the body on each prompt and its [response, code] state. Returns the responses' [tokens, width] states."""
    starts = np.array([np.size(prompt) for prompt in prompts])
    ends = starts + [len(state) for state in z]
    ids = np.full((len(prompts), ends.max()), model.spec.mask_id)
    for row, prompt in enumerate(prompts):
        ids[row, : starts[row]] = prompt
    places = np.arange(ids.shape[1])
    real = places < ends[:, None]
    soft = torch.from_numpy(np.flatnonzero(real & (places >= starts[:, None]))).to(model.device)
    inputs = model.embed(torch.from_numpy(ids).to(model.device))
    converted = Converter.of(model)(torch.cat(list(z)), model, sharpness).to(inputs.dtype)
    inputs = inputs.flatten(0, 1).index_copy(0, soft, converted).view_as(inputs)
    return model.embedded_states(inputs, real).flatten(0, 1).index_select(0, soft - int(model.spec.logit_shift))


def mean_code(logits: Tensor, codes: Tensor, support: int) -> Tensor:
    """Computes F, the [tokens, code] mean of the likeliest tokens' codes, from [tokens, vocab] logits."""
    with torch.autocast(logits.device.type, enabled=False):
        if support >= logits.shape[1]:
            return logits.softmax(-1) @ codes.float()
        top, tokens = logits.topk(support, sorted=False)
        return torch.nn.functional.embedding_bag(tokens, codes.float(), per_sample_weights=top.softmax(-1), mode="sum")


@dataclass(frozen=True, kw_only=True)
class PathRollout(Rollout):
    path: np.ndarray = field(compare=False, repr=False)
    """The [passes, response, code] states of Euler's method."""


class SdeSampler(Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spec.block_causal:
            raise UserError("sampling.sde needs a bidirectional model, and this one is block-causal.")
        self.sde = cast(SdeConfig, self.config.method)
        self.block_size = self.config.max_new_tokens

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        size = self.config.batch_size
        batches = (requests[first : first + size] for first in range(0, len(requests), size))
        return [rollout for batch in batches for rollout in self._solve(batch)]

    def _solve(self, requests: Sequence[Request]) -> list[Rollout]:
        model, sde, converter = self.model, self.sde, Converter.of(self.model)
        codes, prompts = converter.codes, [request.prompt_ids for request in requests]
        length, head_rows = self.block_size, LOGITS_PER_CALL // len(codes) + 1

        def noise() -> Tensor:
            normal = [request.rng.standard_normal((length, codes.shape[1]), np.float32) for request in requests]
            return torch.from_numpy(np.stack(normal)).to(model.device)

        def logits(z: Tensor) -> Iterator[Tensor]:
            return map(model.token_logits, soft_states(model, prompts, z.unbind(), sde.sharpness).split(head_rows))

        def draws(z: Tensor) -> list[Draw]:
            uniform = torch.from_numpy(np.concatenate([request.rng.random(length, np.float32) for request in requests]))
            pairs = zip(logits(z), uniform.to(model.device).split(head_rows), strict=True)
            return [draw(rows, numbers, self.config) for rows, numbers in pairs]

        def denoise(z: Tensor) -> Tensor:
            if sde.solver == "ancestral":  # a long step along the mean would end where no token's code leads
                return codes[torch.cat([each.token for each in draws(z)])].float().view_as(z)
            return torch.cat([mean_code(rows, codes, sde.support) for rows in logits(z)]).view_as(z)

        grid, eta = grid_of(sde, converter).tolist(), eta_of(sde)
        if sde.solver == "heun":
            states = [heun(denoise, grid[0] * torch.nn.functional.normalize(noise(), dim=2), grid, eta, noise)]
        else:
            start = torch.zeros(len(requests), length, codes.shape[1], device=model.device)
            states = euler(denoise, start, grid, eta, noise)

        drawn = draws(states[-1])
        tokens = torch.cat([each.token for each in drawn]).view(-1, length).tolist()
        log_probs = torch.cat([each.log_prob for each in drawn]).view(-1, length).tolist()
        entropies = torch.cat([each.entropy for each in drawn]).view(-1, length).tolist()
        rollouts = [
            self.make_rollout(
                request, tokens[row], [sde.passes - 1] * length, log_probs[row], sde.passes, entropies[row]
            )
            for row, request in enumerate(requests)
        ]
        if sde.solver != "euler":
            return rollouts
        paths = torch.stack(states, dim=1).cpu().numpy()
        return [PathRollout(**vars(rollout), path=path) for rollout, path in zip(rollouts, paths, strict=True)]
