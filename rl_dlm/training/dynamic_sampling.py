"""DAPO's dynamic sampling: which groups a batch keeps, and how many more it draws.

Both follow from the global batch's rewards alone, so every rank comes to the same rounds.
"""

from math import ceil

import numpy as np

from rl_dlm.objectives.advantages import has_spread


def kept_groups(rewards: np.ndarray, wanted: int) -> np.ndarray:
    """Marks the first `wanted` groups whose rewards differ, among [groups, group_size] rewards."""
    differ = np.array([has_spread(group) for group in rewards])
    return differ & (differ.cumsum() <= wanted)


def next_round_size(kept: np.ndarray, wanted: int) -> int:
    """Counts the prompts that should fill the batch, at the share kept so far. A round is at most a whole batch."""
    count = int(kept.sum())
    return min(wanted, ceil((wanted - count) * len(kept) / count)) if count else wanted
