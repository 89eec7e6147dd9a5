"""Random streams, keyed by what they are for and never by rank or batch position."""

from functools import lru_cache
from typing import Literal, get_args

import numpy as np

from rl_dlm.errors import UserError

Key = tuple[int, int, int]
"""Seed, step and prompt."""

# A purpose's place in this list is part of its streams, so new ones go at the end. "method" is a method's own noise.
Purpose = Literal[
    "rollout", "masks", "shared masks", "data order", "method", "corruption", "rounding", "sampler gap", "curriculum"
]


def generator(purpose: Purpose, key: Key, sample: int = 0) -> np.random.Generator:
    """Returns the random stream for this purpose, key and sample of the prompt."""
    seed, step, prompt = key
    if seed < 0:
        raise UserError(f"The seed is {seed}. Use 0 or more.")
    stream = (get_args(Purpose).index(purpose), step, prompt, sample)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def in_turn(sample: int, turn: int) -> int:
    """Returns what stands for a sample in the streams of its episode's turn. The first turn's is the sample itself."""
    return sample + (turn << 32)


@lru_cache(maxsize=128)
def shuffled(size: int, key: Key) -> np.ndarray:
    """Returns the order of so many rows in one pass through them."""
    return generator("data order", key).permutation(size)
