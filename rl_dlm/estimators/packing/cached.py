"""Packs plans so that a bidirectional model computes what it does under the sampler's `dual` or `prefix` cache.

For each block, the row holds the refresh pass: the canvas with this block and all after it masked, which sees only
itself. Then come the block's views, each over the sampler's window. A view sees its own keys and values inside the
window, and the refresh pass's outside it. So no cache is stored, and the gradient flows through both.

The caches are Fast-dLLM's, https://arxiv.org/abs/2505.22618.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np
from torch import Tensor

from rl_dlm.estimators.packing.base import Cost, Packing, states_at
from rl_dlm.estimators.packing.row import CONTEXT, TILE_QUERIES, Row
from rl_dlm.estimators.packing.tiled import Tiled
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload
from rl_dlm.rollout.config import check_cache


def _window(response: Response, start: int) -> range:
    """Returns the positions that the sampler runs in the later steps of the block at `start`."""
    end = response.canvas_end if response.cache == "prefix" else min(start + response.block_size, response.canvas_end)
    return range(start - response.spec.logit_shift, end)


def _is_refresh(response: Response, view: View) -> bool:
    """Whether the view is a block's first step, which the refresh pass has computed already."""
    return bool((view.ids == response.spec.mask_id).all())


def _first_block_key(response: Response) -> Hashable:
    """Identifies the first block's refresh pass, which holds nothing of the response."""
    return response.tokens[: response.prompt_length].tobytes(), response.canvas_end


class CachedRow(Row):
    """A row of refresh passes and views, with repeated position ids."""

    def __init__(self) -> None:
        super().__init__()
        self.first_blocks: dict[Hashable, np.ndarray] = {}

    def _refresh_pass(self, ids: np.ndarray, key: Hashable) -> np.ndarray:
        """Returns the places of a refresh pass, and appends it unless one with this key is there. None is no key."""
        if key in self.first_blocks:
            return self.first_blocks[key]
        places = self.append(ids, 0, is_view=False)
        self.tiles.append((places, places))
        return places if key is None else self.first_blocks.setdefault(key, places)

    def add_block(self, response: Response, views: Sequence[View]) -> list[np.ndarray]:
        """Appends the views of one block. Returns, for each, where in the row its scored tokens are predicted."""
        start, window = views[0].start, _window(response, views[0].start)
        canvas = response.canvas.copy()
        canvas[start:] = response.spec.mask_id
        refresh = self._refresh_pass(canvas, _first_block_key(response) if start == response.prompt_length else None)
        sources, tile_start = [], self.length
        for count, view in enumerate(views, 1):
            if _is_refresh(response, view):
                places = refresh[window.start : window.stop]
            else:
                ids = np.concatenate([canvas[window.start : start], view.ids, canvas[start + len(view.ids) :]])
                places = self.append(ids[: len(window)], window.start, is_view=True)
            # With the shift, the window starts one position earlier and is read one position earlier.
            sources.append(places[view.scored - start])
            is_full = self.length - tile_start + len(window) > TILE_QUERIES
            if self.length > tile_start and (is_full or count == len(views)):
                queries, tile_start = np.arange(tile_start, self.length), self.length
                self.tiles.append((queries, np.concatenate([refresh[: window.start], queries, refresh[window.stop :]])))
        return sources

    def run(self, model: DiffusionLM, needed: Tensor) -> Tensor:
        position, _, view, _ = self.by_place()

        def sees(query: np.ndarray, key: np.ndarray) -> np.ndarray:
            return (view[key] == view[query]) | (view[key] == CONTEXT)

        attend = Tiled(self.tiles, sees, model.device)
        return model.packed_states(self.embedded(model), upload(position, model.device).long(), attend, needed)


def _by_block(plan: Plan) -> Iterator[list[View]]:
    """Yields the runs of views that are of one block. `plan_group` has sorted them, so a block has one run."""
    return (list(views) for _, views in groupby(plan.views, key=lambda view: view.start))


class CachedPacking(Packing):
    def cost(self, plan: Plan) -> Cost:
        response, positions = plan.response, 0
        for views in _by_block(plan):
            later_steps = sum(not _is_refresh(response, view) for view in views)
            positions += response.canvas_end + later_steps * len(_window(response, views[0].start))
        cost = Cost(positions, positions * response.canvas_end)
        if plan.views[0].start == response.prompt_length:
            return cost._replace(shared_positions=response.canvas_end, key=_first_block_key(response))
        return cost

    def split(self, plan: Plan, limit: int) -> Iterator[Sequence[View]]:
        # Each run repeats its block's refresh pass, so it keeps at least as much room for views.
        room = max(limit - plan.response.canvas_end, plan.response.canvas_end)
        for views in _by_block(plan):
            size = room // len(_window(plan.response, views[0].start))
            yield from (views[first : first + size] for first in range(0, len(views), size))

    def states(self, model: DiffusionLM, plans: Sequence[Plan]) -> Tensor:
        check_cache("estimator.cache", plans[0].response.cache, model.spec, model.is_encoder)
        row = CachedRow()
        sources = [each for plan in plans for views in _by_block(plan) for each in row.add_block(plan.response, views)]
        return states_at(partial(row.run, model), np.concatenate(sources), model.device)
