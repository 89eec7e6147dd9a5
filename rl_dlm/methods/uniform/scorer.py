"""Scores the views of a model that denoises uniform noise.

What a view's `method_state` holds says what it is:

- nothing: a corrupted canvas, which predicts the response's tokens at temperature 1;
- `signal`: the same, conditioned on these [canvas, width] mean embeddings;
- `step`: a recorded step, which predicts that step's draws, with its signal and temperature;
- `next_token`: no canvas. Each scored token is predicted from the clean text before it.

A signal is an input that the new, old and reference policies share, so no gradient flows through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.packing.base import states_at
from rl_dlm.estimators.packing.block_causal import PackedRow
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.uniform.conditioning import to_device
from rl_dlm.models.transfers import upload


class ConditionedRow(PackedRow):
    def sources(self, response: Response, view: View, clean: np.ndarray, noisy: np.ndarray) -> np.ndarray:
        if "next_token" in view.method_state:
            return clean[view.scored - 1]
        return super().sources(response, view, clean, noisy)

    def signal(self, like: Tensor) -> Tensor:
        signal = torch.zeros_like(like)
        for response, view, places in self.views:
            own = view.method_state.get("signal")
            if "step" in view.method_state and response.method_state["signals"].size:
                own = to_device(response.method_state["signals"][view.method_state["step"]], like.device)
            if own is not None:
                signal[places[0] : places[-1] + 1] = own
        return signal


@dataclass(frozen=True)
class UniformScorer(Scorer):
    def states(self, plans: Sequence[Plan]) -> Tensor:
        if not plans:
            return super().states(plans)
        row = ConditionedRow()
        sources = np.concatenate([source for plan in plans for source in row.add(plan)])
        return states_at(partial(row.run, self.model, plans[0].response.block_size), sources, self.model.device)

    def targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        """Returns the [scored] tokens, and their [scored] temperatures."""
        tokens, temperatures = [], [np.zeros(0)]
        for response, view in ((plan.response, view) for plan in plans for view in plan.views):
            record, step = response.method_state, view.method_state.get("step")
            tokens.append(
                response.tokens[view.scored] if step is None else record["drawn"][step][view.scored - view.start]
            )
            temperatures.append(np.full(len(view.scored), 1.0 if step is None else record["temperatures"][step]))
        return [self._joined(tokens), upload(np.concatenate(temperatures).astype(np.float32), self.model.device)]

    def tempered(self, logits: Tensor, *targets: Tensor) -> Tensor:
        return logits / targets[1][:, None]
