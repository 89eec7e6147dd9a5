"""95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats


class Interval(NamedTuple):
    value: float
    low: float | None
    high: float | None

    def columns(self, name: str) -> dict[str, float | None]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Student's t over independent values. One value has no interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, None, None)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return Interval(mean, mean - margin, mean + margin)


def share_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Wilson's interval for the mean of values in 0..1, which stays honest near 0 and 1.

    It is exact in its assumptions for yes-or-no values, and conservative for shares, whose variance is smaller.
    """
    count, share, z = len(values), float(np.mean(values)), stats.norm.ppf(0.975)
    centre = share + z**2 / (2 * count)
    margin = z * (share * (1 - share) / count + z**2 / (4 * count**2)) ** 0.5
    low, high = (float(np.clip(edge / (1 + z**2 / count), 0, 1)) for edge in (centre - margin, centre + margin))
    return Interval(share, min(low, share), max(high, share))


def describe(row: dict[str, float | None], name: str, style: str = ".3g") -> str:
    """The columns of `name` as text, such as `0.5 [0.4, 0.6]`."""
    if row.get(name) is None:
        return "-"
    value, low, high = (row.get(key) for key in (name, f"{name}_low", f"{name}_high"))
    return f"{value:{style}}" if low is None else f"{value:{style}} [{low:{style}}, {high:{style}}]"
