"""Chooses the rows of each batch from the seed and the batch's number alone, so a resume has nothing to replay."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from rl_dlm.randomness import Key, generator
from rl_dlm.recipe.training import TrainingConfig

T = TypeVar("T")


@lru_cache(maxsize=16)
def _epoch_order(seed: int, epoch: int, round_number: int, size: int) -> np.ndarray:
    return generator("data order", (seed, epoch, round_number)).permutation(size)


def draw_rows(
    rows: Sequence[T], config: TrainingConfig, number: int, indices: Iterable[int] | None = None
) -> dict[Key, T]:
    """Returns the rows at these `indices` of global batch `number`, or all of its rows, by their random keys.

    Indices past `prompts_per_step` are dynamic sampling's. Each further round goes through the rows in its own order.
    """
    drawn, count = {}, config.prompts_per_step
    for index in range(count) if indices is None else indices:
        round_number, offset = divmod(index, count)
        epoch, position = divmod(number * count + offset, len(rows))
        order = _epoch_order(config.seed, epoch, round_number, len(rows))
        drawn[config.seed, number + 1, index] = rows[order[position]]  # the keys of step 0 are evaluation's
    return drawn
