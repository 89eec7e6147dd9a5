"""Means with 95% intervals."""

from collections.abc import Sequence
from math import ceil, floor, inf
from typing import NamedTuple

import numpy as np
from scipy import stats


class Interval(NamedTuple):
    value: float
    low: float | None
    high: float | None

    def columns(self, name: str) -> dict[str, float | None]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean_interval(values: Sequence[float] | np.ndarray, within: tuple[float, float] = (-inf, inf)) -> Interval:
    """Computes Student's interval for the mean of independent values, cut to the range that the mean must lie in.

    One value has no interval.
    """
    mean = float(np.mean(values))
    if len(values) < 2:
        return Interval(mean, None, None)
    margin = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return Interval(mean, max(mean - margin, within[0]), min(mean + margin, within[1]))


def share_interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Computes Wilson's interval for the mean of values in 0..1, which stays honest near 0 and 1.

    It is meant for yes-or-no values. For fractions it is conservative: their variance is smaller, and their sum is
    rounded outwards.
    """
    total = round(float(np.sum(values)), 9)
    below, above = (stats.binomtest(k, len(values)).proportion_ci(method="wilson") for k in (floor(total), ceil(total)))
    return Interval(float(np.mean(values)), float(below.low), float(above.high))


def describe(row: dict[str, float | None], name: str, style: str = ".3g") -> str:
    """Formats the columns of `name` as text, such as `0.5 [0.4, 0.6]`."""
    if row.get(name) is None:
        return "-"
    value, low, high = (row.get(key) for key in (name, f"{name}_low", f"{name}_high"))
    return f"{value:{style}}" if low is None else f"{value:{style}} [{low:{style}}, {high:{style}}]"
