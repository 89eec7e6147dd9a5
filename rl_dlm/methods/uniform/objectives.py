"""Supervised training under uniform noise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.estimators.uniform import corrupted, stop_positions
from rl_dlm.methods.uniform.conditioning import mean_embeddings
from rl_dlm.methods.uniform.scorer import UniformScorer
from rl_dlm.objectives.supervised import Item, SupervisedObjective
from rl_dlm.randomness import generator


def _next_token_view(response: Response, weight: float) -> View:
    """Scores the prompt and the reply through its stop token. Their mean counts `weight` times for each reply token."""
    stops = stop_positions(response)
    scored = np.arange(1, min(stops, default=len(response.tokens) - 1) + 1)
    weights = np.full(len(scored), weight * len(response) / len(scored))
    # The clean text is laid out up to a view's start, so this one is the last scored token alone.
    return View(scored[-1], response.tokens[scored[-1:]], scored, weights, method_state={"next_token": True})


class DenoisingObjective(SupervisedObjective):
    """The public scripts choose one canvas of a row. This sees each once, which has the same mean and less variance."""

    def _canvases(self, item: Item) -> Plan:
        response, rng = item[0], generator("masks", item[1])
        views = [
            View(block[0], corrupted(response, block, rng), block, np.ones(len(block))) for block in response.blocks
        ]
        return Plan(response, views)

    def _with_next_tokens(self, plan: Plan) -> Plan:
        weight = self.section.next_token_weight
        return replace(plan, views=[*plan.views, _next_token_view(plan.response, weight)]) if weight else plan

    def typical_plan(self, item: Item) -> Plan:
        return self._with_next_tokens(self._canvases(item))

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        plans = list(map(self._canvases, items))
        share = self.section.self_conditioning_share
        chosen = [index for index, (_, key) in enumerate(items) if generator("method", key).random() < share]
        if chosen:
            views = [view for index in chosen for view in plans[index].views]
            signals = iter(self._signals([plans[index] for index in chosen], scorer).split([len(v.ids) for v in views]))
            for index in chosen:
                conditioned = [replace(view, method_state={"signal": next(signals)}) for view in plans[index].views]
                plans[index] = replace(plans[index], views=conditioned)
        return list(map(self._with_next_tokens, plans))

    @torch.no_grad()
    def _signals(self, plans: Sequence[Plan], scorer: Scorer) -> Tensor:
        """Returns the [scored, width] mean embeddings of the model's own untempered predictions."""
        return torch.cat([mean_embeddings(self.model, logits.softmax(-1)) for logits in scorer.logits(plans)])

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        return super().loss(items, UniformScorer(**vars(scorer)))
