"""Packs plans for a block-causal model: one row, in which a completion's views share its clean text."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.packing.base import Cost, Packing, states_at
from rl_dlm.estimators.packing.row import CONTEXT, TILE_QUERIES, Row
from rl_dlm.estimators.packing.tiled import Tiled
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.models.attention import ByWindow
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


def shared_length(plan: Plan) -> int:
    """Counts the clean tokens in whole prompt blocks, which a group has in common."""
    return max(0, min(plan.response.first_block_start, max(view.start for view in plan.views)))


def prompt_key(plan: Plan) -> tuple[bytes, int]:
    response = plan.response
    return response.tokens[: shared_length(plan)].tobytes(), response.first_block_start % response.block_size


def inherited_length(plan: Plan, previous: Plan) -> int:
    """Counts the clean tokens that a later turn's prompt has in common with the plan of the turn before it."""
    later, earlier = plan.response, previous.response
    length = min(later.prompt_length, len(earlier.tokens))
    if length <= earlier.prompt_length:
        return 0
    common = int(np.cumprod(later.tokens[:length] == earlier.tokens[:length]).sum())
    if common <= earlier.prompt_length:
        return 0
    common = min(common, shared_length(plan), max(view.start for view in previous.views))
    return later.spec.reusable_length(common, (earlier.prompt_length, later.prompt_length), later.block_size)


def _as_sampled(response: Response, view: View) -> np.ndarray:
    """Returns a view's ids. A first token that is drawn in a step of its own is there before any other is predicted."""
    if not response.spec.first_token_from_prefix or view.start < response.prompt_length:
        return view.ids
    return np.concatenate([response.tokens[view.start : view.start + 1], view.ids[1:]])


class PackedRow(Row):
    """A row that holds each prompt once, then each completion's clean blocks and views, with repeated position ids.

    The prompt of a later turn starts from the clean blocks of the turn before it.
    With `merges_equal`, a block or view that is already there after the same text is not added again.
    """

    def __init__(self, merges_equal: bool = False, on_cpu: bool = False) -> None:
        super().__init__()
        self.merges_equal, self.on_cpu = merges_equal, on_cpu
        self.prompts: dict[tuple[bytes, int], np.ndarray] = {}
        self.segment_places: dict[Hashable, np.ndarray] = {}
        self.views: list[tuple[Response, View, np.ndarray]] = []
        """The views in the row, each with its positions there."""
        self.previous: tuple[Plan, np.ndarray] | None = None
        """The last plan that was added, with the places of its clean text."""

    def _place(self, ids: np.ndarray, before: np.ndarray, is_view: bool, border: int) -> np.ndarray:
        """Returns the places of a segment that follows the clean places `before`, whose last identifies them all."""
        if not self.merges_equal:
            return self.append(ids, len(before), is_view, border)
        key = (*before[-1:].tolist(), ids.tobytes(), is_view, border)
        if key not in self.segment_places:
            self.segment_places[key] = self.append(ids, len(before), is_view, border)
        return self.segment_places[key]

    def _tile_queries(self, keys: int) -> int:
        """A CPU pays for each hidden pair, so its tiles are as small as the copies of their keys allow."""
        return min(TILE_QUERIES, keys // 4) if self.on_cpu else TILE_QUERIES

    def add(self, plan: Plan) -> list[np.ndarray]:
        """Appends a plan. Returns, for each view, where in the row its scored tokens are predicted."""
        response, key, border = plan.response, prompt_key(plan), plan.response.first_block_start
        if key not in self.prompts:
            kept = self.previous[1][: inherited_length(plan, self.previous[0])] if self.previous else np.arange(0)
            new = self.append(response.tokens[len(kept) : shared_length(plan)], len(kept), False, border)
            self.prompts[key] = np.concatenate([kept, new])
            if len(new):
                self.tiles.append((new, self.prompts[key]))
        clean = self.prompts[key]
        sources = {}
        tile_start, noisy = self.length, []
        for count, index in enumerate(sorted(range(len(plan.views)), key=lambda i: plan.views[i].start), 1):
            view = plan.views[index]
            for start in range(len(clean), view.start, response.block_size):
                block = response.tokens[start : min(start + response.block_size, view.start)]
                clean = np.concatenate([clean, self._place(block, clean, False, border)])
            noisy.append(self._place(_as_sampled(response, view), clean[: view.start], True, border))
            self.views.append((response, view, noisy[-1]))
            sources[index] = self.sources(response, view, clean, noisy[-1])
            if self.length - tile_start >= (1 if count == len(plan.views) else self._tile_queries(len(clean))):
                keys = np.concatenate([clean, np.unique(np.concatenate(noisy))])
                self.tiles.append((np.arange(tile_start, self.length), keys))
                tile_start, noisy = self.length, []
        self.previous = plan, clean
        return [sources[index] for index in range(len(plan.views))]

    def sources(self, response: Response, view: View, clean: np.ndarray, noisy: np.ndarray) -> np.ndarray:
        """Finds where a view's scored tokens are predicted, among the places of the clean text and of the view."""
        spec, offsets = response.spec, view.scored - view.start
        # A shifted first token is read from the clean position before the window.
        shifted = spec.logit_shift | (spec.first_token_from_prefix & (offsets == 0))
        return np.concatenate([[clean[view.start - 1] if view.start else 0], noisy])[offsets + 1 - shifted]

    def signal(self, like: Tensor) -> Tensor | None:
        """Returns what a self-conditioned model's views are conditioned on, as [length, width]."""
        return None

    def run(self, model: DiffusionLM, block_size: int, needed: Tensor) -> Tensor:
        position, start, view, border = self.by_place()
        is_clean, block_end = view == CONTEXT, position + 1 + (border - position - 1) % block_size
        if model.spec.causal_prefix:
            block_end = np.where(is_clean, position + 1, block_end)
        clean_end = np.where(is_clean, block_end, start)
        # A sliding window ends with a clean token itself, and with an open block's first for all of that block.
        window_end = np.where(is_clean, position, start)

        def sees(window: int | None, query: np.ndarray, key: np.ndarray) -> np.ndarray:
            own = (view[key] == view[query]) & (position[key] < block_end[query])
            visible = own | (is_clean[key] & (position[key] < clean_end[query]))
            return visible & (position[key] > window_end[query] - window) if window else visible

        inputs = self.embedded(model)
        if model.is_self_conditioned:
            opened = model.open_block_inputs(inputs, self.signal(inputs))
            inputs = torch.where(upload(is_clean, model.device)[:, None], inputs, opened)
        attend = ByWindow(model.windows, lambda window: Tiled(self.tiles, partial(sees, window), model.device))
        return model.packed_states(inputs, upload(position, model.device).long(), attend, needed)


class BlockCausalPacking(Packing):
    inherited = staticmethod(inherited_length)

    def cost(self, plan: Plan) -> Cost:
        clean = max(view.start for view in plan.views)
        pairs = clean**2 / 2 + sum(len(view.ids) * (view.start + len(view.ids)) for view in plan.views)
        return Cost(clean + sum(len(view.ids) for view in plan.views), pairs, shared_length(plan), prompt_key(plan))

    def split(self, plan: Plan, limit: int) -> Iterator[Sequence[View]]:
        # Each run repeats the clean text, so it keeps room for a noisy copy of the response.
        length = len(plan.response.tokens)
        size = max(limit - length, length) // max(len(view.ids) for view in plan.views) + 1
        return (plan.views[first : first + size] for first in range(0, len(plan.views), size))

    def states(self, model: DiffusionLM, plans: Sequence[Plan]) -> Tensor:
        # A GPU waits for the host, so fewer positions would not repay the search, or a size that no dry run foresees.
        on_cpu = model.device.type == "cpu"
        row = PackedRow(merges_equal=on_cpu and not model.has_dropout_on, on_cpu=on_cpu)
        sources = np.concatenate([source for plan in plans for source in row.add(plan)])
        return states_at(partial(row.run, model, plans[0].response.block_size), sources, model.device)
