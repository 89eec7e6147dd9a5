"""Compares samplers of free text at equal quality: by a judge's perplexity, where texts are as varied as real ones.

Every sampler has a setting, such as its temperature, that trades perplexity for variety. It is put where the texts just
pass three checks, so that short, repetitive or copied text cannot win.
"""

from collections.abc import Callable, Sequence

import numpy as np

from experiments._harness import Row

# The least shares of what as many real texts have: of their words, distinct word pairs, and text that is not copied.
LEAST_WORDS, LEAST_DISTINCT, LEAST_NEW = 0.8, 0.9, 0.9
HALVINGS = 3


def variety(texts: Row, real: Row) -> float:
    """Says how well texts pass their worst check. They pass all three from 1 up."""
    return min(
        texts["words"] / real["words"] / LEAST_WORDS,
        (texts["distinct_2"] or 0) / real["distinct_2"] / LEAST_DISTINCT,
        (1 - (texts["copying"] or 0)) / (1 - real["copying"]) / LEAST_NEW,
    )


def just_passing(measure: Callable[[float], Row], low: float, high: float, real: Row) -> Row:
    """Finds the lowest setting whose texts pass, by halving and interpolation, or else the most varied."""
    tried: dict[float, Row] = {}

    def at(value: float) -> Row:
        if value not in tried:
            texts = measure(value)
            tried[value] = texts | {"value": value, "variety": variety(texts, real)}
        return tried[value]

    for _ in range(HALVINGS):
        middle = round((low + high) / 2, 4)
        low, high = (low, middle) if at(middle)["variety"] >= 1 else (middle, high)
    if at(high)["variety"] < 1:
        found = max(tried.values(), key=lambda row: row["variety"])
    elif at(low)["variety"] >= 1:
        found = at(low)
    else:
        share = (1 - at(low)["variety"]) / (at(high)["variety"] - at(low)["variety"])
        above = at(high)["perplexity"]
        perplexity = (at(low)["perplexity"] or above) ** (1 - share) * above**share
        found = at(high) | {"value": round(low + share * (high - low), 2), "perplexity": perplexity, "variety": 1}
    return found | {"tried": list(tried.values())}


def best(found: Sequence[Row]) -> Row:
    """Chooses the lowest perplexity among settings that pass, or else the most varied."""
    return max(found, key=lambda row: (min(row["variety"], 1), -(row["perplexity"] or np.inf)))


def saving(point: Row, baseline: Sequence[Row]) -> Row:
    """Divides the baseline's passes at this perplexity by the point's. Beyond its curve, that is a bound."""
    passes = np.log([row["passes"] for row in baseline])
    reached = np.minimum.accumulate(np.log([row["perplexity"] for row in baseline]))
    wanted = np.log(point["perplexity"])
    needed = np.exp(np.interp(-wanted, -reached, passes))
    bound = "at most" if wanted > reached[0] else "at least" if wanted < reached[-1] else None
    return {"ratio": float(needed / point["passes"]), "bound": bound}
