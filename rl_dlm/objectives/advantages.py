"""Turns rewards into advantages. An advantage is a function of one group's [graded] rewards."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from rl_dlm.errors import UserError, excerpt
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.rewards.cells import Row
from rl_dlm.user_functions import Choice, call, describe_result, function_of, is_custom, name_of

# Rewards closer than this share of their size differ only by float32's rounding, which standardising would blow up.
TIE = 4 * float(np.finfo(np.float32).eps)
DEVIATION_FLOOR = 1e-4  # TRL's
DIPOD_WEIGHT = 0.05  # its authors', for rewards between 0 and 1


def has_spread(rewards: np.ndarray) -> bool:
    graded = rewards[~np.isnan(rewards)]
    return len(graded) > 1 and bool(np.ptp(graded) > TIE * np.abs(graded).max())


def deviation(rewards: np.ndarray, token_variances: Sequence[float] = ()) -> float:
    """Returns the sample standard deviation of the rewards that are not NaN, or 0 if they are too few.

    With rewards by token, the mean of their variances within completions is added to its square.
    """
    graded = rewards[~np.isnan(rewards)]
    between = float(graded.var(ddof=1)) if len(graded) > 1 else 0.0
    return float(np.sqrt(between + sum(token_variances) / max(1, len(token_variances))))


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


class GradedGroup(NamedTuple):
    """Holds a group's graded completions."""

    rewards: np.ndarray  # [graded]
    lengths: Sequence[int]
    """Each one's response tokens."""
    token_rewards: Sequence[np.ndarray] | None = None
    """Each one's [response] rewards, whose mean is its reward, if those of any differ by token."""
    rollouts: Sequence[Any] = ()
    rows: Sequence[Row] = ()

    @property
    def token_variances(self) -> list[float]:
        return [float(each.var()) for each in self.token_rewards or ()] or [0.0] * len(self.rewards)


def _checked(value: Any, index: int, group: GradedGroup, advantage: Choice) -> np.ndarray:
    """Returns what a user's advantage gave one completion, as a number or as [response] values."""
    values, length = np.array(None), group.lengths[index]
    with suppress(ValueError):  # it is ragged
        values = np.asarray(value)
    prompt = f", for the row whose prompt is {excerpt(group.rows[index]['prompt'])}" if group.rows else ""
    if values.shape not in ((), (length,)) or values.dtype.kind not in "biuf":
        raise UserError(
            f"The advantage {name_of(advantage)} must give completion {index + 1} of its group a number, or one for "
            f"each of its {length} response_ids, but gave {describe_result(values if values.ndim else value)}{prompt}."
        )
    if not np.isfinite(values).all():
        raise UserError(
            f"The advantage {name_of(advantage)} returned a value that is not finite, for the rewards {group.rewards}."
        )
    return values.astype(float)


def _custom(advantage: Choice, group: GradedGroup) -> list[np.ndarray]:
    if group.token_rewards:
        raise UserError(
            f"A reward gave a value for each token, but the advantage {name_of(advantage)} takes one for each "
            "completion. Use a built-in advantage, or give the credit by token in yours, from `rollouts`."
        )
    parameters = list(inspect.signature(function_of(advantage)).parameters)[1:]
    named = {name: list(getattr(group, name)) for name in ("rollouts", "rows") if name in parameters}
    result = call("advantage", advantage, group.rewards.copy(), **named)
    is_list = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
    if not is_list or len(result) != len(group.rewards):
        raise UserError(
            f"The advantage {name_of(advantage)} must return a number for each of a group's {len(group.rewards)} "
            f"rewards, but returned {describe_result(result)}."
        )
    return [_checked(value, index, group, advantage) for index, value in enumerate(result)]


def _built_in(name: Choice, group: GradedGroup) -> list[np.ndarray]:
    """With rewards by token, each token's reward takes the place of its completion's, against the same baseline."""
    if not group.token_rewards:
        return list(ADVANTAGES[name](group.rewards))
    centred = ADVANTAGES["mean" if name == "standardized" else name](group.rewards)
    scale = deviation(group.rewards, group.token_variances) if name == "standardized" else 1
    return [(base + each - each.mean()) / scale for base, each in zip(centred, group.token_rewards, strict=True)]


def group_advantages(group: GradedGroup, batch_deviation: float, config: ObjectiveConfig) -> list[np.ndarray]:
    """Returns each completion's [response] advantages."""
    choice = "mean" if config.scale_rewards and config.advantage == "standardized" else config.advantage
    values = _custom(choice, group) if is_custom(choice) else _built_in(choice, group)
    if config.scale_rewards in ("group", "batch"):
        scale = deviation(group.rewards, group.token_variances) if config.scale_rewards == "group" else batch_deviation
        values = [each / (scale + DEVIATION_FLOOR) for each in values]
    if config.name == "wd1" and not any(map(np.ptp, values)):  # advantages that differ by token are refused
        shared = np.array([each.max() for each in values])
        # Scaled by the group's size, so that a mean over completions is wd1's sum over a group.
        values = list(len(shared) * (softmax(shared) - softmax(-shared)))
    return [np.full(length, each) for length, each in zip(group.lengths, values, strict=True)]
