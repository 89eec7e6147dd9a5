"""Packs plans for a bidirectional model without a cache: a padded row for each view, with the whole canvas."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from rl_dlm.estimators.packing.base import Cost, Packing, states_at
from rl_dlm.estimators.plan import Plan, View
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


def canvas_rows(model: DiffusionLM, plans: Sequence[Plan]) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Lays out a whole canvas for each view.

    Returns [views, length] ids, their [views] lengths, and the [scored] places in the flattened rows that predict the
    scored tokens.
    """
    views = [(plan.response, view) for plan in plans for view in plan.views]
    lengths = np.array([response.canvas_end for response, _ in views])
    ids = np.full((len(views), lengths.max()), model.spec.mask_id)
    sources = []
    for row, (response, view) in enumerate(views):
        ids[row, : view.start] = response.tokens[: view.start]
        ids[row, view.start : view.start + len(view.ids)] = view.ids
        sources.append(row * ids.shape[1] + view.scored - model.spec.logit_shift)
    return upload(ids, model.device), lengths, np.concatenate(sources)


class CanvasPacking(Packing):
    def cost(self, plan: Plan) -> Cost:
        positions = len(plan.views) * plan.response.canvas_end
        return Cost(positions, positions * plan.response.canvas_end)

    def split(self, plan: Plan, limit: int) -> Iterator[Sequence[View]]:
        return ([view] for view in plan.views)

    def states(self, model: DiffusionLM, plans: Sequence[Plan]) -> Tensor:
        ids, lengths, sources = canvas_rows(model, plans)
        return states_at(partial(model.padded_states, ids, lengths), sources, model.device)
