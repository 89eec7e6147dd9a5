"""Compares samplers of free text at equal quality: by a judge's perplexity, where texts are as varied as real ones.

Every sampler has a setting, such as its temperature, that trades perplexity for variety. It is put where the texts just
pass three checks, so that short, repetitive or copied text cannot win.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from experiments._harness import Row
from rl_dlm.analysis.plots import STYLE

# The least shares of what as many real texts have: of their words, distinct word pairs, and text that is not copied.
LEAST_WORDS, LEAST_DISTINCT, LEAST_NEW = 0.8, 0.9, 0.9
HALVINGS = 3
STEP, MOST_STEPS = 0.15, 4


def variety(texts: Row, real: Row) -> float:
    """Says how well texts pass their worst check. They pass all three from 1 up."""
    return min(
        texts["words"] / real["words"] / LEAST_WORDS,
        (texts["distinct_2"] or 0) / real["distinct_2"] / LEAST_DISTINCT,
        (1 - (texts["copying"] or 0)) / (1 - real["copying"]) / LEAST_NEW,
    )


class Search:
    """Looks for the value of a setting at which texts just pass, and measures each value once."""

    def __init__(self, measure: Callable[[float], Row], real: Row) -> None:
        self.measure, self.real = measure, real
        self.tried: dict[float, Row] = {}

    def _passes(self, value: float) -> bool:
        if value not in self.tried:
            texts = self.measure(value)
            self.tried[value] = texts | {"value": value, "variety": variety(texts, self.real)}
        return self.tried[value]["variety"] >= 1

    def _between(self, low: float, high: float) -> Row:
        """Interpolates the figures where the texts start to pass. If they never do, it takes the most varied."""
        if not self._passes(high):
            found = max(self.tried.values(), key=lambda row: row["variety"])
        elif self._passes(low):
            found = self.tried[low]
        else:
            below, above = self.tried[low], self.tried[high]
            share = (1 - below["variety"]) / (above["variety"] - below["variety"])
            found = above | {
                key: old ** (1 - share) * new**share if "perplexity" in key else old + share * (new - old)
                for key, new in above.items()
                if isinstance(new, float) and (old := below[key]) is not None
            }
            found |= {"value": round(low + share * (high - low), 2), "variety": 1}
        return found | {"tried": list(self.tried.values())}

    def within(self, low: float, high: float) -> Row:
        for _ in range(HALVINGS):
            middle = round((low + high) / 2, 4)
            low, high = (low, middle) if self._passes(middle) else (middle, high)
        return self._between(low, high)

    def near(self, value: float) -> Row:
        """Steps down from a value that passes, or up from one that fails, until that changes."""
        passed = self._passes(value)
        for _ in range(MOST_STEPS):
            last, value = value, max(0, round(value + (-STEP if passed else STEP), 4))
            if self._passes(value) != passed:
                break
        return self._between(*sorted((last, value)))


def best(found: Sequence[Row]) -> Row:
    """Chooses the lowest perplexity among settings that pass, or else the most varied."""
    return max(found, key=lambda row: (min(row["variety"], 1), -(row["perplexity"] or np.inf)))


def saving(point: Row, baseline: Sequence[Row]) -> Row:
    """Divides the baseline's passes at this perplexity by the point's. Beyond its curve, that is a bound.

    The interval is that of the point's perplexity alone.
    """
    passes = np.log([row["passes"] for row in baseline])
    reached = np.minimum.accumulate(np.log([row["perplexity"] for row in baseline]))
    wanted = np.log([point[f"perplexity{end}"] for end in ("", "_high", "_low")])
    ratios = np.exp(np.interp(-wanted, -reached, passes)) / point["passes"]
    bound = "at most" if wanted[0] > reached[0] else "at least" if wanted[0] < reached[-1] else None
    return dict(zip(("ratio", "ratio_low", "ratio_high"), ratios.tolist(), strict=True)) | {"bound": bound}


@rc_context(STYLE)
def plot(curves: Mapping[str, Sequence[Row]], real: Row, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, rows in curves.items():
        keys = ("passes", "perplexity", "perplexity_low", "perplexity_high")
        passes, mean, low, high = np.array([[row[key] for key in keys] for row in rows]).T
        label = name + " (not varied enough)" * any(row["variety"] < 1 for row in rows)
        axes.errorbar(passes, mean, (mean - low, high - mean), marker="o", markersize=4, capsize=2, label=label)
    axes.axhline(real["perplexity"], color="0.5", linestyle=":", label="real questions")
    axes.set(xscale="log", yscale="log", xlabel="cost, in forward passes", ylabel="perplexity at equal variety")
    for axis, ticks in ((axes.xaxis, (2, 4, 8, 16)), (axes.yaxis, (30, 50, 100, 200, 300, 1000, 3000))):
        shown = [tick for tick in ticks if tick <= axis.get_view_interval()[1]]
        axis.set_ticks(shown, map(str, shown))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=110)
