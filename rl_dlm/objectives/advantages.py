"""Turns rewards into advantages. An advantage is a function of one group's [graded] rewards."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from rl_dlm.errors import UserError
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.user_functions import Choice, call, describe_result, is_custom, name_of

# Rewards closer than this share of their size differ only by float32's rounding, which standardising would blow up.
TIE = 4 * float(np.finfo(np.float32).eps)
DEVIATION_FLOOR = 1e-4  # TRL's
DIPOD_WEIGHT = 0.05  # its authors', for rewards between 0 and 1


def has_spread(rewards: np.ndarray) -> bool:
    graded = rewards[~np.isnan(rewards)]
    return len(graded) > 1 and bool(np.ptp(graded) > TIE * np.abs(graded).max())


def deviation(rewards: np.ndarray) -> float:
    """Returns the sample standard deviation of the rewards that are not NaN, or 0 if they are too few."""
    graded = rewards[~np.isnan(rewards)]
    return float(graded.std(ddof=1)) if len(graded) > 1 else 0.0


def mean(rewards: np.ndarray) -> np.ndarray:
    return rewards - rewards.mean() if has_spread(rewards) else np.zeros_like(rewards)


def standardized(rewards: np.ndarray) -> np.ndarray:
    centred = mean(rewards)
    return centred / (deviation(centred) or 1)


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    return mean(rewards) * (len(rewards) / max(1, len(rewards) - 1))


def dipod(rewards: np.ndarray) -> np.ndarray:
    """Raises every completion's ELBO a little, which shrinks its gap, as in https://arxiv.org/abs/2606.13795."""
    return mean(rewards) + DIPOD_WEIGHT


ADVANTAGES: dict[Choice, Callable[[np.ndarray], np.ndarray]] = {
    each.__name__: each for each in (standardized, mean, leave_one_out, dipod)
}


def _own(advantage: Choice, rewards: np.ndarray) -> np.ndarray:
    result = call("advantage", advantage, rewards.copy())
    values = np.asarray(result)
    if values.shape != rewards.shape or values.dtype.kind not in "biuf":
        raise UserError(
            f"The advantage {name_of(advantage)} must return a number for each of a group's {len(rewards)} rewards, "
            f"but returned {describe_result(result)}."
        )
    if not np.isfinite(values).all():
        raise UserError(
            f"The advantage {name_of(advantage)} returned a value that is not finite, for the rewards {rewards}."
        )
    return values.astype(float)


def _of_group(rewards: np.ndarray, batch_deviation: float, config: ObjectiveConfig) -> np.ndarray:
    choice = "mean" if config.scale_rewards and config.advantage == "standardized" else config.advantage
    values = _own(choice, rewards) if is_custom(choice) else ADVANTAGES[choice](rewards)
    if config.scale_rewards in ("group", "batch"):
        values /= (deviation(rewards) if config.scale_rewards == "group" else batch_deviation) + DEVIATION_FLOOR
    if config.name == "wd1":
        # Scaled by the group's size, so that a mean over completions is wd1's sum over a group.
        values = len(values) * (softmax(values) - softmax(-values))
    return values


def batch_advantages(rewards: np.ndarray, config: ObjectiveConfig) -> np.ndarray:
    """Turns [groups, group_size] rewards into advantages. A NaN is left out: it gets 0, and is in no baseline."""
    advantages, batch_deviation = np.zeros(rewards.shape), deviation(rewards)
    for row, group in zip(advantages, rewards, strict=True):
        if (graded := ~np.isnan(group)).any():
            row[graded] = _of_group(group[graded], batch_deviation, config)
    return advantages
