"""DSL's samplers: all response positions move together, and tokens are picked only at the end."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rl_dlm.continuous.channel import snr_grid
from rl_dlm.continuous.converter import Converter
from rl_dlm.estimators.scorer import LOGITS_PER_PIECE
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.batch import Request
from rl_dlm.rollout.config import SamplingConfig, SdeConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.rollout.unmasking import draw

Denoiser = Callable[[Tensor], Tensor]
Noise = Callable[[], Tensor]
_HEUN_ETA = ((9, 0.1), (17, 0.05), (33, 0.01))


def eta_of(config: SdeConfig) -> float:
    if config.eta is not None:
        return config.eta
    return 1.0 if config.solver == "euler" else next((eta for most, eta in _HEUN_ETA if config.passes <= most), 0.005)


def grid_of(config: SdeConfig, converter: Converter) -> np.ndarray:
    return converter.snr_scale * snr_grid((config.passes - 1) // (2 if config.solver == "heun" else 1))


def euler(denoise: Denoiser, z: Tensor, grid: Sequence[float], eta: float, noise: Noise) -> list[Tensor]:
    """Every state. Each step is Gaussian: N(z + dg F(z), eta^2 dg)."""
    path = [z]
    for low, high in pairwise(grid):
        path.append(path[-1] + (high - low) * denoise(path[-1]) + eta * (high - low) ** 0.5 * noise())
    return path


def heun(denoise: Denoiser, z: Tensor, grid: Sequence[float], eta: float, noise: Noise) -> Tensor:
    """The last state. Heun's method on y = z / g, written in z."""
    for low, high in pairwise(grid):
        step = high - low
        kick, first = eta * step**0.5 * noise(), denoise(z)
        predicted = high / low * (z + (first - z / low) * step + kick)
        z = z + step * (first + denoise(predicted)) / 2 + kick
    return z


def soft_states(model: DiffusionLM, prompts: Sequence[ArrayLike], z: Sequence[Tensor], sharpness: float) -> Tensor:
    """The [tokens, width] states that predict the responses, from a [response, code] state for each prompt."""
    starts = np.array([np.size(prompt) for prompt in prompts])
    ends = starts + [len(state) for state in z]
    ids = np.full((len(prompts), ends.max()), model.spec.mask_id)
    for row, prompt in enumerate(prompts):
        ids[row, : starts[row]] = prompt
    places = np.arange(ids.shape[1])
    soft = torch.from_numpy(np.flatnonzero((places >= starts[:, None]) & (places < ends[:, None]))).to(model.device)
    inputs = model.embed(torch.from_numpy(ids).to(model.device))
    converted = Converter.of(model)(torch.cat(list(z)), model, sharpness).to(inputs.dtype)
    inputs = inputs.flatten(0, 1).index_copy(0, soft, converted).view_as(inputs)
    return model.embedded_states(inputs, ends).flatten(0, 1).index_select(0, soft - int(model.spec.logit_shift))


def mean_code(logits: Tensor, codes: Tensor, support: int) -> Tensor:
    """F: [tokens, vocab] logits to the [tokens, code] mean of the likeliest tokens' codes."""
    with torch.autocast(logits.device.type, enabled=False):
        if support >= logits.shape[1]:
            return logits.softmax(-1) @ codes.float()
        top, tokens = logits.topk(support, sorted=False)
        return torch.nn.functional.embedding_bag(tokens, codes.float(), per_sample_weights=top.softmax(-1), mode="sum")


class SdeSampler(Sampler):
    def __init__(self, model: DiffusionLM, config: SamplingConfig, most: Callable[[int], int] = int) -> None:
        super().__init__(model, config, most)
        assert config.sde is not None
        self.sde, self.block_size = config.sde, config.max_new_tokens

    def _decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        size = self.config.batch_size
        return [
            rollout
            for first in range(0, len(requests), size)
            for rollout in self._solve(requests[first : first + size])
        ]

    def _solve(self, requests: Sequence[Request]) -> list[Rollout]:
        model, sde, converter = self.model, self.sde, Converter.of(self.model)
        codes, prompts = converter.codes, [request.prompt_ids for request in requests]
        shape = (self.block_size, codes.shape[1])
        piece = LOGITS_PER_PIECE // len(codes) + 1

        def noise() -> Tensor:
            return torch.from_numpy(np.stack([r.rng.standard_normal(shape, np.float32) for r in requests])).to(
                model.device
            )

        def denoise(z: Tensor) -> Tensor:
            pieces = soft_states(model, prompts, z.unbind(), sde.sharpness).split(piece)
            return torch.cat([mean_code(model.token_logits(states), codes, sde.support) for states in pieces]).view_as(
                z
            )

        grid, path = grid_of(sde, converter).tolist(), None
        if sde.solver == "heun":
            z = heun(denoise, grid[0] * torch.nn.functional.normalize(noise(), dim=2), grid, eta_of(sde), noise)
        else:
            states = euler(denoise, torch.zeros(len(requests), *shape, device=model.device), grid, eta_of(sde), noise)
            z, path = states[-1], torch.stack(states, dim=1).cpu().numpy()
        uniform = torch.from_numpy(np.concatenate([r.rng.random(shape[0], np.float32) for r in requests])).to(
            model.device
        )
        pieces = zip(
            soft_states(model, prompts, z.unbind(), sde.sharpness).split(piece), uniform.split(piece), strict=True
        )
        drawn = [draw(model.token_logits(states), numbers, self.config) for states, numbers in pieces]
        tokens, log_probs = (torch.cat([each[field] for each in drawn]).view(z.shape[:2]).tolist() for field in (0, 1))
        steps = [sde.passes - 1] * shape[0]
        return [
            self._rollout(r, tokens[i], steps, log_probs[i], passes=sde.passes, path=None if path is None else path[i])
            for i, r in enumerate(requests)
        ]
