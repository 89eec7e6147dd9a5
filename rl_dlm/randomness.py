"""Random streams, keyed by what they are for and never by rank or batch position."""

from typing import Literal, get_args

import numpy as np

from rl_dlm.errors import UserError

Key = tuple[int, int, int]
"""Seed, step and prompt."""

Purpose = Literal["rollout", "masks", "shared masks", "data order", "latent", "corruption"]


def generator(purpose: Purpose, key: Key, sample: int = 0) -> np.random.Generator:
    seed, step, prompt = key
    if seed < 0:
        raise UserError(f"The seed is {seed}. Use 0 or more.")
    stream = (get_args(Purpose).index(purpose), step, prompt, sample)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))
