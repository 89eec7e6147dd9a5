"""Scores continuous states: DSL's training loss, and the density of an Euler rollout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rl_dlm.continuous.channel import noised, training_snrs
from rl_dlm.continuous.converter import Converter
from rl_dlm.continuous.sde import eta_of, grid_of, mean_code, soft_states
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.published import trajectory
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.rollout.config import SdeConfig


def dsl_plan(response: Response, converter: Converter, rng: np.random.Generator) -> Plan:
    """A path of one noisy state, from which every response token is predicted."""
    codes = converter.codes[response.tokens[response.positions]].float().cpu().numpy()
    z = noised(codes, converter.snr_scale * training_snrs(len(codes), rng), rng)
    response = replace(response, path=z[None])
    return Plan(response, trajectory(response, rng))


@dataclass(frozen=True)
class PathScorer(Scorer):
    """A path's last state scores the tokens, and each earlier one the Gaussian step to the next."""

    sde: SdeConfig | None = None

    def _chunk_states(self, plans: Sequence[Plan]) -> Tensor:
        model, sharpness = self.model, self.sde.sharpness if self.sde else 1.0
        if not plans:
            return soft_states(model, [[0]], [torch.zeros_like(Converter.of(model).codes[:1]).float()], sharpness)[:0]
        views = [(plan.response, view) for plan in plans for view in plan.views]
        z = [torch.from_numpy(response.path[view.state]).to(model.device) for response, view in views]
        return soft_states(model, [response.tokens[: response.prompt_length] for response, _ in views], z, sharpness)

    def _targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        """Also each entry's [scored, code] move and its [scored] step in SNR, which is 0 for the last state."""
        if self.sde is None:
            return super()._targets(plans)
        converter = Converter.of(self.model)
        gains = np.diff(grid_of(self.sde, converter))
        moves, steps = [np.zeros((0, converter.codes.shape[1]))], [np.zeros(0)]
        for path in (plan.response.path for plan in plans):
            moves += list(np.diff(path, axis=0, append=path[-1:]))
            steps.append(np.append(gains, 0).repeat(path.shape[1]))
        more = (
            torch.from_numpy(np.concatenate(arrays)).to(self.model.device, torch.float32) for arrays in (moves, steps)
        )
        return [*super()._targets(plans), *more]

    def _head(self, states: Tensor, *targets: Tensor) -> Tensor:
        if self.sde is None:
            return super()._head(states, *targets)
        tokens, moves, steps = targets
        logits = self.model.token_logits(states)
        mean = mean_code(logits, Converter.of(self.model).codes, self.sde.support)
        variance = eta_of(self.sde) ** 2 * steps.masked_fill(steps == 0, 1)
        distance = (moves - steps[:, None] * mean).square().sum(1)
        density = -(distance / variance + moves.shape[1] * (2 * math.pi * variance).log()) / 2
        return torch.where(steps > 0, density, self._token_log_probs(logits, tokens))
