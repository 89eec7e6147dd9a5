"""Scores continuous states: DSL's training loss, and the density of an Euler rollout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.scorer import Scorer, Scores
from rl_dlm.methods.dsl.converter import Converter
from rl_dlm.methods.dsl.sampler import eta_of, grid_of, mean_code, soft_states


@dataclass(frozen=True)
class StateView(View):
    """A view in which a state of the response's path stands in for the ids."""

    z: np.ndarray  # [response, code]


class PathScorer(Scorer):
    """Scores a response's path: the tokens in its last state, and in each earlier one the Gaussian step onward."""

    def __call__(self, plans: Sequence[Plan]) -> Scores:
        """Scores each plan's one view, which is of the whole response, in every state of the path."""

        def by_state(plan: Plan) -> Plan:
            (view,) = plan.views
            return Plan(plan.response, [StateView(**vars(view), z=z) for z in plan.response.method_state["path"]])

        return super().__call__([by_state(plan) for plan in plans])

    def states(self, plans: Sequence[Plan]) -> Tensor:
        model, sharpness = self.model, self.section.sharpness if self.section else 1.0
        if not plans:
            return soft_states(model, [[0]], [torch.zeros_like(Converter.of(model).codes[:1]).float()], sharpness)[:0]
        views: list[tuple[Response, Any]] = [(plan.response, view) for plan in plans for view in plan.views]
        z = [torch.from_numpy(view.z).to(model.device) for _, view in views]
        return soft_states(model, [response.tokens[: response.prompt_length] for response, _ in views], z, sharpness)

    def targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        """Adds each entry's [scored, code] move and its [scored] step in SNR, which is 0 for the last state."""
        if self.section is None:
            return super().targets(plans)
        converter = Converter.of(self.model)
        gains = np.diff(grid_of(self.section, converter))
        moves, steps = [np.zeros((0, converter.codes.shape[1]))], [np.zeros(0)]
        for path in (plan.response.method_state["path"] for plan in plans):
            moves += list(np.diff(path, axis=0, append=path[-1:]))
            steps.append(np.append(gains, 0).repeat(path.shape[1]))
        more = (
            torch.from_numpy(np.concatenate(arrays)).to(self.model.device, torch.float32) for arrays in (moves, steps)
        )
        return [*super().targets(plans), *more]

    def log_probs(self, logits: Tensor, *targets: Tensor) -> Tensor:
        if self.section is None:
            return super().log_probs(logits, *targets)
        tokens, moves, steps = targets
        mean = mean_code(logits, Converter.of(self.model).codes, self.section.support)
        variance = eta_of(self.section) ** 2 * steps.masked_fill(steps == 0, 1)
        distance = (moves - steps[:, None] * mean).square().sum(1)
        density = -(distance / variance + moves.shape[1] * (2 * math.pi * variance).log()) / 2
        return torch.where(steps > 0, density, super().log_probs(logits, tokens))
