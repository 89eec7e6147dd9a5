"""Unbiased estimators of the block ELBO (docs/estimators.md defines it).

"See Every Block Once" is https://arxiv.org/abs/2611.17754.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from math import comb
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response, View

# Steps of this length round the unit circle are spread evenly, however many are taken.
GOLDEN_STEP = (5**0.5 - 1) / 2
MAX_EXACT_BLOCK = 8


@dataclass(frozen=True)
class Block:
    """A block's positions: those that the ELBO reveals in random order, and one that may have to come before them."""

    response: Response
    free: np.ndarray
    first: int | None = None

    def view(self, masked: ArrayLike, weight: float, share: float) -> View:
        """Masks and scores some free positions. `share` is this view's part of the block's estimate.

        The first token is predicted from the text before the block, so every view scores it exactly, and at no cost.
        """
        view = self.response.view(masked, weight)
        if self.first is None:
            return view
        if len(view.scored) == len(self.free) and self._first_had_company():
            view.ids[0] = self.response.spec.mask_id
        return replace(view, scored=np.append(self.first, view.scored), weights=np.append(share, view.weights))

    def _first_had_company(self) -> bool:
        """Tells whether the sampler drew other tokens in the first one's step, and so from a wholly masked block."""
        steps = self.response.reveal_steps
        return steps is not None and bool((steps[self.free] == steps[self.first]).any())


def _blocks(response: Response) -> list[Block]:
    has_first = response.spec.reveals_first_token_first and not response.any_order
    return [
        Block(response, block[1:], int(block[0]))
        if has_first and len(block) > 1 and block[0] == response.block_start(block[0])
        else Block(response, block)
        for block in response.blocks
    ]


def _anchor_odds(response: Response, block: np.ndarray, focus: float) -> np.ndarray:
    """Gives each token's odds of being the anchor: uniform, with the fraction `focus` moved to uncertain tokens."""
    uniform = np.full(len(block), 1 / len(block))
    if not focus:
        return uniform
    if response.uncertainty is None:
        raise UserError("The option `focus` needs sampled rollouts, and these completions were given. Leave it out.")
    uncertainty = response.uncertainty[block]
    return (1 - focus) * uniform + focus * uncertainty / uncertainty.sum() if uncertainty.any() else uniform


def full_block(
    response: Response,
    rng: np.random.Generator,
    *,
    views: PositiveInt = 1,
    mirrored: bool = False,
    stratified: bool = False,
    focus: Annotated[float, Field(ge=0, lt=1)] = 0.0,
) -> list[View]:
    """Sees every block once, or `views` times, as in https://arxiv.org/abs/2611.17754.

    A mask of size m is an anchor and m - 1 other tokens. Its weight is 1 over its tokens' summed odds of being the
    anchor, which is the paper's n / m for uniform odds and stays unbiased for any others. A mirrored pair shares its
    anchor and splits the other tokens between its two masks.
    """
    plan = []
    level = rng.random()
    for block in _blocks(response):
        free, odds = block.free, _anchor_odds(response, block.free, focus)
        for _ in range(views // 2 if mirrored else views):
            level = (level + GOLDEN_STEP) % 1 if stratified else rng.random()
            size = int(level * len(free)) + 1
            anchor = min(int(odds.cumsum().searchsorted(rng.random())), len(free) - 1)
            others = [index for index in rng.permutation(len(free)) if index != anchor]
            for rest in (others[: size - 1], others[size - 1 :])[: 1 + mirrored]:
                mask = [anchor, *rest]
                plan.append(block.view(free[mask], 1 / (views * odds[mask].sum()), 1 / views))
    return plan


def random_block(response: Response, rng: np.random.Generator, *, views: PositiveInt = 1) -> list[View]:
    """Draws `views` times as many blocks as there are, with replacement."""
    blocks = _blocks(response)
    plan = []
    for _ in range(views * len(blocks)):
        block = blocks[rng.integers(len(blocks))]
        size = rng.integers(len(block.free)) + 1
        plan.append(block.view(rng.permutation(block.free)[:size], len(block.free) / (size * views), 1 / views))
    return plan


def exact(response: Response, rng: np.random.Generator) -> list[View]:
    """Enumerates every mask of every block: 2^n - 1 views for n tokens in free order."""
    if max(map(len, response.blocks), default=0) > MAX_EXACT_BLOCK:
        raise UserError(f"The exact estimator takes blocks of at most {MAX_EXACT_BLOCK} tokens. Use full_block.")
    return [
        block.view(mask, 1 / (size * comb(len(block.free), size)), 1 / (2 ** len(block.free) - 1))
        for block in _blocks(response)
        for size in range(1, len(block.free) + 1)
        for mask in combinations(block.free, size)
    ]
