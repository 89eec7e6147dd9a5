"""The estimators that score the denoising steps which the sampler recorded: all of them, or a part.

`high_entropy` is JustGRPO's (https://arxiv.org/abs/2601.15165), and `fallbacks` ForkGRPO's
(https://arxiv.org/abs/2609.39859).
"""

from dataclasses import replace
from itertools import groupby
from math import ceil
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response, View

# Of the odds of a draw by entropy, this fraction is spread evenly. It bounds the weights, and leaves no step out.
UNIFORM_ODDS = 0.1


def _merged_steps(response: Response, reveal_steps: np.ndarray, merge: int) -> np.ndarray:
    """Gives each response token the first of the `merge` steps that count as one with its own: [response]."""
    steps = reveal_steps[response.positions]
    if not response.scores_single_blocks:
        return steps - steps % merge
    # A view is of one block, so the count starts again in each.
    first = np.concatenate([np.full(len(block), reveal_steps[block].min()) for block in response.blocks])
    return steps - (steps - first) % merge


def step_views(response: Response, revealed: np.ndarray, weights: np.ndarray) -> list[View]:
    """Makes a view of each step that revealed a token with a weight. Both arrays are [response]."""
    positions, views = response.positions, []
    for step in np.unique(revealed[weights > 0]):
        end = response.block_start(positions[revealed == step].max()) + response.block_size
        scored = (revealed == step) & (weights > 0)
        views.append(
            response.view(positions[(revealed >= step) & (positions < end)], weights[scored], positions[scored])
        )
    return views


def _subset(
    views: list[View], count: int, most_uncertain: bool, uncertainty: np.ndarray, rng: np.random.Generator
) -> list[View]:
    """Keeps `count` of one block's steps, in their order."""
    if len(views) <= count:
        return views
    if most_uncertain:
        ranked = np.argsort([-uncertainty[view.scored].sum() for view in views], kind="stable")
        return [views[index] for index in sorted(ranked[:count])]
    kept = (views[index] for index in sorted(rng.choice(len(views), count, replace=False)))
    return [replace(view, weights=view.weights * len(views) / count) for view in kept]


def _drawn_by_entropy(views: list[View], count: int, response: Response, rng: np.random.Generator) -> list[View]:
    """Draws `count` of one block's steps with replacement, by their tokens' entropy, and weights them by 1 / odds."""
    if response.entropies is None:
        raise UserError("The option `by_entropy` needs rollouts from a sampler that records entropies.")
    if len(views) <= count:
        return views
    entropies = np.array([response.entropies[view.scored - response.prompt_length].sum() for view in views]).clip(min=0)
    odds = np.full(len(views), 1 / len(views))
    if entropies.any():
        odds = UNIFORM_ODDS * odds + (1 - UNIFORM_ODDS) * entropies / entropies.sum()
    factors = rng.multinomial(count, odds) / (count * odds)
    return [replace(view, weights=view.weights * factor) for view, factor in zip(views, factors, strict=True) if factor]


def trajectory(
    response: Response,
    rng: np.random.Generator,
    *,
    merge: PositiveInt = 1,
    steps: PositiveInt | None = None,
    by_entropy: bool = False,
    most_uncertain: bool = False,
) -> list[View]:
    """Scores each token in the state in which it was revealed, as TraceRL does. `merge` steps count as one.

    With `steps`, it scores only so many of each block. They are drawn uniformly or `by_entropy`, and rescaled so as to
    be unbiased. `most_uncertain` takes those whose tokens were the least likely, since the others have little gradient.
    """
    if response.reveal_steps is None or response.uncertainty is None:
        raise UserError("The trajectory estimator needs sampled rollouts, and these completions were given.")
    views = step_views(response, _merged_steps(response, response.reveal_steps, merge), np.ones(len(response)))
    if steps is None:
        return views
    by_block = (list(block) for _, block in groupby(views, key=lambda view: view.start))
    if by_entropy:
        return [view for block in by_block for view in _drawn_by_entropy(block, steps, response, rng)]
    return [view for block in by_block for view in _subset(block, steps, most_uncertain, response.uncertainty, rng)]


def high_entropy(
    response: Response, rng: np.random.Generator, *, share: Annotated[float, Field(gt=0, le=1)] = 0.25
) -> list[View]:
    """Scores the `share` of the response's tokens that were drawn with the most entropy, as JustGRPO-Fast does."""
    if response.reveal_steps is None or response.entropies is None:
        raise UserError("The high_entropy estimator needs rollouts from a sampler that records entropies.")
    weights = np.zeros(len(response))
    weights[np.argsort(-response.entropies, kind="stable")[: ceil(round(share * len(response), 6))]] = 1
    return step_views(response, response.reveal_steps[response.positions], weights)


def fallbacks(response: Response, rng: np.random.Generator, *, per_block: PositiveInt | None = None) -> list[View]:
    """Scores the tokens that were revealed without passing the threshold, up to the first stop token, as ForkGRPO does.

    The weights add up to the response's length, so a mean over its tokens is one over its fallbacks. `per_block` scores
    a uniform sample of so many in each block, rescaled so as to be unbiased.
    """
    if response.reveal_steps is None or response.fallbacks is None:
        raise UserError("The fallbacks estimator needs rollouts that the built-in engine sampled with a threshold.")
    is_stop = np.isin(response.tokens[response.positions], response.spec.stop_ids)
    counted, weights = response.fallbacks & (is_stop.cumsum() - is_stop == 0), np.zeros(len(response))
    for block in response.blocks:
        offsets = block - response.prompt_length
        if len(found := offsets[counted[offsets]]):
            chosen = rng.permutation(found)[:per_block]
            weights[chosen] = len(found) / len(chosen) * len(response) / counted.sum()
    return step_views(response, response.reveal_steps[response.positions], weights)


def all_masked(response: Response, rng: np.random.Generator, *, steps: PositiveInt = 1) -> list[View]:
    """Draws `steps` of each block's recorded states, and scores all that is masked in them, for distillation.

    A block's weights add up to its length. They estimate no likelihood.
    """
    if response.reveal_steps is None:
        raise UserError("The all_masked estimator needs sampled rollouts, and these completions were given.")
    positions, revealed, views = response.positions, response.reveal_steps, []
    for block in response.blocks:
        drawn = np.sort(rng.permutation(np.unique(revealed[block]))[:steps])
        for step in drawn:
            end = response.block_start(positions[revealed[positions] == step].max()) + response.block_size
            masked, scored = (
                positions[(revealed[positions] >= step) & (positions < end)],
                block[revealed[block] >= step],
            )
            views.append(response.view(masked, len(block) / (len(scored) * len(drawn)), scored))
    return views
