"""Draws a task by its weight at the step, and a row by its recent pass rate."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rl_dlm.data.config import DrawingConfig
from rl_dlm.errors import UserError, suggest
from rl_dlm.randomness import Key, generator, shuffled

ALL_ROWS = ""
# A figure is the mean of a row's or a task's first so many groups, and from then on a moving average of that span.
ROW_SPAN, TASK_SPAN = 2, 32


class History(NamedTuple):
    """Holds what a curriculum has drawn and seen. A figure is a mean of 4p(1 - p) over groups, with their count."""

    positions: dict[str, int]
    """The place in the order of each weighted task's rows, or in that of all rows."""
    rows: dict[str, tuple[float, int]]
    tasks: dict[str, tuple[float, int]]
    """Of each row's first group alone, since it stands for the rows that have had none."""


def _add(figures: dict[str, tuple[float, int]], name: str, value: float, span: int, first: tuple[float, int]) -> None:
    mean, count = figures.get(name, first)
    figures[name] = mean + (value - mean) / min(count + 1, span), count + 1


class Curriculum:
    """Goes through a task's rows in shuffled epochs, and passes over those that are always or never solved.

    A group with the pass rate p has verdicts of variance p(1 - p), and its gradient grows with that. So a row is taken
    with the chance 4p(1 - p), but never with less than the floor, so that a row which has come within reach is found.
    """

    def __init__(self, tasks: Sequence[str | None], config: DrawingConfig) -> None:
        self.tasks, self.config = [task or ALL_ROWS for task in tasks], config
        self.pools: dict[str, list[int]] = {}
        for row, task in enumerate(self.tasks):
            self.pools.setdefault(task if config.task_weights else ALL_ROWS, []).append(row)
        if config.task_weights:
            self._check_names(config.task_weights)

    def _check_names(self, weighted: Iterable[str]) -> None:
        if ALL_ROWS in self.pools:
            raise UserError("data.task_weights needs tasks. Set data.mix, or data.task_column.")
        if unknown := sorted(set(weighted) - self.pools.keys()):
            advice = suggest(unknown[0], self.pools)
            raise UserError(f"data.task_weights: no training row has the task {unknown[0]!r}.{advice}")
        if missing := sorted(self.pools.keys() - set(weighted)):
            raise UserError(f"data.task_weights lacks the task {missing[0]!r}. Give each a weight, which may be 0.")

    def draw(self, key: Key, step: int, history: History) -> int:
        """Returns the next row, for the batch that follows `step` updates."""
        rng, name = generator("curriculum", key), ALL_ROWS
        if weights := self.config.weights_at(step):
            name = list(weights)[rng.choice(len(weights), p=np.array([*weights.values()]) / sum(weights.values()))]
        pool = self.pools[name]
        while True:
            epoch, position = divmod(history.positions.get(name, 0), len(pool))
            history.positions[name] = history.positions.get(name, 0) + 1
            row = pool[shuffled(len(pool), (key[0], epoch, 0))[position]]
            if rng.random() < self._chance(row, history):
                return row

    def _chance(self, row: int, history: History) -> float:
        if self.config.curriculum is None:
            return 1.0
        mean, _ = history.rows.get(str(row)) or history.tasks.get(self.tasks[row], (1.0, 1))
        return max(mean, self.config.curriculum.floor)

    def observe(self, row: int, verdicts: Iterable[float | None], history: History) -> None:
        if self.config.curriculum is None or not (known := [each for each in verdicts if each is not None]):
            return
        rate = fmean(known)
        if str(row) not in history.rows:
            _add(history.tasks, self.tasks[row], 4 * rate * (1 - rate), TASK_SPAN, first=(1.0, 1))
        _add(history.rows, str(row), 4 * rate * (1 - rate), ROW_SPAN, first=(0.0, 0))
