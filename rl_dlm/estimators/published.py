"""The estimators of other RL methods. None of them estimates the block ELBO.

`mean_field` is d1's (https://arxiv.org/abs/2504.12216), and `spg_block` SPG's (https://github.com/facebookresearch/SPG).
"""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from rl_dlm.estimators.plan import Response, View

Share = Annotated[float, Field(ge=0, lt=1)]


def _whole(response: Response, masks: list[tuple[np.ndarray, float]]) -> list[View]:
    """Makes views of the whole response, from masks and their weights. An empty mask adds nothing."""
    return [response.view(mask, weight, through=len(response.tokens) - 1) for mask, weight in masks if len(mask)]


def _noised(end: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    return np.flatnonzero(rng.random(end) < rate)


def sequence(
    response: Response, rng: np.random.Generator, *, draws: PositiveInt = 1, complementary: bool = False
) -> list[View]:
    """Estimates the ELBO of the response as one block. With `complementary`, each draw is ESPO's pair of masks."""
    length, masks = len(response), []
    for _ in range(draws):
        order = rng.permutation(response.positions)
        if complementary:
            pair = np.split(order, [rng.integers(length + 1)])
            masks += [(mask, (length + 1) / (2 * draws * len(mask))) for mask in pair if len(mask)]
        else:
            size = rng.integers(length) + 1
            masks.append((order[:size], length / (draws * size)))
    return _whole(response, masks)


def mean_field(response: Response, rng: np.random.Generator, *, prompt_noise: Share = 0.15) -> list[View]:
    """Masks the whole response and some of the prompt in one view, as d1 does."""
    masked = np.concatenate([_noised(response.prompt_length, prompt_noise, rng), response.positions])
    return [response.view(masked, 1.0, scored=response.positions)]


def coupled(response: Response, rng: np.random.Generator) -> list[View]:
    """Makes Coupled-GRPO's three views: everything masked, a mask at a rate t in (0.2, 0.8), and its complement."""
    positions, rate = response.positions, rng.uniform(0.2, 0.8)
    chosen = rng.random(len(positions)) < rate
    return _whole(response, [(positions, 0.5), (positions[chosen], 0.5 / rate), (positions[~chosen], 0.5 / (1 - rate))])


def quadrature(response: Response, rng: np.random.Generator, *, nodes: PositiveInt = 2) -> list[View]:
    """Integrates the sequence ELBO over the mask rate at fixed Gauss-Legendre nodes, as GDPO does."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    masks = [
        (response.positions[rng.random(len(response)) < rate], weight / rate)
        for rate, weight in zip((points + 1) / 2, weights / 2, strict=True)
    ]
    return _whole(response, masks)


def spg_block(
    response: Response, rng: np.random.Generator, *, draws: PositiveInt = 2, context_noise: Share = 0.15
) -> list[View]:
    """Masks one block partly, later ones fully and earlier text lightly, as SPG does. Scores the response's masks."""
    plan = []
    for index in np.resize(rng.permutation(len(response.blocks)), draws):
        block = response.blocks[index]
        inside = rng.permutation(block)[: rng.integers(len(block)) + 1]
        later = np.arange(block[-1] + 1, len(response.tokens))
        masked = np.concatenate([_noised(block[0], context_noise, rng), inside, later])
        scored = masked[masked >= response.prompt_length]
        plan.append(response.view(masked, len(response) / (draws * len(scored)), scored=scored))
    return plan
