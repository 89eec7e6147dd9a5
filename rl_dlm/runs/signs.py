"""Measures the signs of trouble in an RL run's lines of metrics. docs/steering.md gives the thresholds' evidence.

A sign's level is 1 at its threshold. Each is a function of the lines so far, so a resume and a report see the same.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf, isclose, sqrt
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from rl_dlm.logs import task_metric

Line = Mapping[str, Any]
Trouble = Literal["collapse", "no gradient", "off-policy"]

SHORT, LONG = 5, 20  # batches, for a sudden change and for a slow one
# A fall must be this many standard errors, since the best of many windows is high by luck, and large enough to matter.
FALL_ERRORS, FALL_DEVIATIONS = 5.0, 0.25
ENTROPY_RATIO, ENTROPY_NATS = 3.0, 0.2
LENGTH_RATIO, TRUNCATED_RISE = 2.0, 0.5
NO_SPREAD, NO_SPREAD_BATCHES, FIRST_BATCHES = 0.9, 10, 3
LARGE_GAP = 0.1
"""Nats a token between the sampler and the policy. Rounding in bfloat16 alone gives 0.05 on a pretrained model."""


class Sign(NamedTuple):
    trouble: Trouble
    name: str
    level: float
    text: str


class Mean(NamedTuple):
    """Holds a mean reward, the variance of one reward, and the number of prompts."""

    value: float
    variance: float
    prompts: float


def _fall(best: Mean, now: Mean) -> float:
    """Returns a fall's level. A group counts as one sample, which can only overstate the noise."""
    if isclose(best.value, now.value):  # a constant reward has no noise to hide its rounding
        return 0.0
    error = sqrt(best.variance / best.prompts + now.variance / now.prompts)
    least = max(FALL_ERRORS * error, FALL_DEVIATIONS * sqrt((best.variance + now.variance) / 2))
    return (best.value - now.value) / least if least else float(now.value < best.value)


class Trends:
    """Follows the reward, entropy and length of all prompts, or of one task's, whose metrics have a `prefix`."""

    def __init__(self, prefix: str, prompts: int, follows_reward: bool) -> None:
        self.prefix, self.prompts, self.follows_reward = prefix, prompts, follows_reward
        self.batches: deque[Line] = deque(maxlen=LONG)
        self.best: dict[int, Mean] = {}
        self.length_at_best, self.least_entropy, self.least_truncated = 0.0, inf, inf

    def _mean(self, name: str, count: int = SHORT) -> float | None:
        values = [line.get(self.prefix + name) for line in list(self.batches)[-count:]]
        return None if len(values) < count or None in values else fmean(values)  # type: ignore[arg-type]

    def _reward(self, count: int) -> Mean:
        lines = list(self.batches)[-count:]
        prompts = [line.get(f"{self.prefix}rows", self.prompts) for line in lines]
        mean = fmean([line[f"{self.prefix}reward"] for line in lines], prompts)
        squares = [line[f"{self.prefix}reward_std"] ** 2 + (line[f"{self.prefix}reward"] - mean) ** 2 for line in lines]
        return Mean(mean, fmean(squares, prompts), sum(prompts))

    def add(self, line: Line) -> Iterator[Sign]:
        if None in (line.get(f"{self.prefix}reward"), line.get(f"{self.prefix}reward_std")):
            return
        self.batches.append(line)
        for count in (count for count in (SHORT, LONG) if len(self.batches) >= count):
            now = self._reward(count)
            if count not in self.best or now.value > self.best[count].value:
                self.best[count] = now
                self.length_at_best = self._mean("completion_length") or 0.0
            if self.follows_reward:
                best, name = self.best[count], f"{self.prefix}reward"
                text = f"{name} has fallen from {best.value:.3g} to {now.value:.3g}"
                yield Sign("collapse", f"{name} {count}", _fall(best, now), text)
        yield from self._running_away()

    def _running_away(self) -> Iterator[Sign]:
        def sign(name: str, level: float, before: float, now: float) -> Sign:
            name = self.prefix + name
            return Sign("collapse", name, level, f"{name} has gone from {before:.3g} to {now:.3g}")

        if (entropy := self._mean("entropy")) is not None:  # it falls in any run that learns
            least = self.least_entropy = min(self.least_entropy, entropy)
            yield sign("entropy", (entropy - least) / max((ENTROPY_RATIO - 1) * least, ENTROPY_NATS), least, entropy)
        if (length := self._mean("completion_length")) and (before := self.length_at_best):  # it may change for gain
            yield sign(
                "completion_length", (max(length / before, before / length) - 1) / (LENGTH_RATIO - 1), before, length
            )
        if (truncated := self._mean("truncated_share")) is not None:
            least = self.least_truncated = min(self.least_truncated, truncated)
            yield sign("truncated_share", (truncated - least) / TRUNCATED_RISE, least, truncated)


class Signs:
    """Reads a run's lines in turn. `recipe` is the run's stored one."""

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        data, prompts = recipe["data"], recipe["training"]["prompts_per_step"]
        # Weights that change move the blended figures on purpose, and drawing by pass rate moves every reward.
        weights = data.get("task_weights") or {}
        shifts = any(len(schedule) > 1 for schedule in weights.values())
        prefixes = [task_metric(task, "") for task in weights] if shifts else [""]
        self.trends = [Trends(prefix, prompts, follows_reward=not data.get("curriculum")) for prefix in prefixes]
        self.no_spread: deque[float] = deque(maxlen=NO_SPREAD_BATCHES)
        self.gaps: deque[float] = deque(maxlen=SHORT)
        self.best_accuracy: Mean | None = None

    def of_batch(self, line: Line) -> Iterator[Sign]:
        for trends in self.trends:
            yield from trends.add(line)
        self.no_spread.append(line.get("no_spread_share", 0))  # distillation compares no rewards
        share, count = fmean(self.no_spread), len(self.no_spread)
        if count == NO_SPREAD_BATCHES or (count >= FIRST_BATCHES and share == 1):
            text = f"in {share:.0%} of the last {count} batches' groups, all completions got the same reward"
            yield Sign("no gradient", "no_spread_share", 1 + 4 * (share - NO_SPREAD), text)
        self.gaps.extend([] if line.get("sampler_gap") is None else [line["sampler_gap"]])
        if len(self.gaps) == SHORT:  # one batch's gap is of few tokens, and can be large by chance
            gap = median(self.gaps)
            yield Sign("off-policy", "sampler_gap", 2 * gap / LARGE_GAP - 1, f"sampler_gap is {gap:.2f} nats a token")

    def of_evaluation(self, line: Line) -> Iterator[Sign]:
        accuracy = line["eval/accuracy"]
        now = Mean(accuracy, max(0, accuracy * (1 - accuracy)), line["eval/rows"])
        best = self.best_accuracy = max(self.best_accuracy or now, now)
        text = f"eval/accuracy has fallen from {best.value:.3g} to {accuracy:.3g}"
        yield Sign("collapse", "eval/accuracy", _fall(best, now), text)
