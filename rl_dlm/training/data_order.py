"""Says which batch a step trains on, and which rows a batch has."""

from collections.abc import Iterable, Sequence
from copy import copy
from math import ceil
from typing import Any, NamedTuple

from rl_dlm.randomness import Key, shuffled
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.curriculum import ALL_ROWS, Curriculum, History


class Origin(NamedTuple):
    """Says where batches are counted from. It moves when a run goes on with another kind of batch."""

    step: int = 0
    number: int = 0
    position: int = 0
    """The rows that earlier batches have taken."""


class DataOrder:
    """Goes through the rows in epochs, each in an order that the seed fixes, unless the recipe has a curriculum.

    `tasks` has an entry for each row. Every rank makes the same calls, and so holds the same state.
    """

    def __init__(self, tasks: Sequence[str | None], recipe: Recipe, updates_per_batch: int = 1) -> None:
        self.size, self.config, self.updates_per_batch = len(tasks), recipe.training, updates_per_batch
        self.origin, self.history = Origin(), History({}, {}, {})
        has_curriculum = recipe.data.task_weights or recipe.data.curriculum
        self.curriculum = Curriculum(tasks, recipe.data) if has_curriculum else None

    def batch_at(self, step: int) -> tuple[int, int]:
        """Returns the number of the batch of the update after `step`, and the updates that it has already had."""
        batches, earlier_updates = divmod(step - self.origin.step, self.updates_per_batch)
        return self.origin.number + batches, earlier_updates

    def step_of(self, number: int) -> int:
        """Returns the updates that come before this batch's first."""
        return self.origin.step + (number - self.origin.number) * self.updates_per_batch

    def key(self, number: int, index: int) -> Key:
        return self.config.seed, number + 1, index  # the keys of step 0 are evaluation's

    def draw(self, number: int, indices: Iterable[int] | None = None) -> dict[Key, int]:
        """Returns the rows at these `indices` of global batch `number`, or all of its rows, by their random keys.

        Indices past `prompts_per_step` are dynamic sampling's. Each further round has its own order of the rows.
        """
        seed, count = self.config.seed, self.config.prompts_per_step
        keys = [self.key(number, index) for index in (range(count) if indices is None else indices)]
        if self.curriculum:
            return {key: self.curriculum.draw(key, self.step_of(number), self.history) for key in keys}
        first, drawn = self.origin.position + (number - self.origin.number) * count, {}
        for key in keys:
            round_number, offset = divmod(key[2], count)
            epoch, position = divmod(first + offset, self.size)
            drawn[key] = int(shuffled(self.size, (seed, epoch, round_number))[position])
        return drawn

    def observe(self, groups: Iterable[tuple[int, Iterable[float | None]]]) -> None:
        """Takes note of each group's row, and of which of its completions were correct."""
        if self.curriculum:
            for row, verdicts in groups:
                self.curriculum.observe(row, verdicts, self.history)

    def restart(self, step: int, prompts_per_step: int, updates_per_batch: int, same_rows: bool) -> None:
        """Begins a new batch at `step`. The arguments describe the batches so far."""
        batches = ceil((step - self.origin.step) / updates_per_batch)
        positions = dict(self.history.positions)
        position = positions.pop(ALL_ROWS, self.origin.position + batches * prompts_per_step)
        self.origin = Origin(step, self.origin.number + batches, position)
        if self.curriculum and ALL_ROWS in self.curriculum.pools:
            positions[ALL_ROWS] = position
        self.history = self.history._replace(positions=positions) if same_rows else History(positions, {}, {})

    def state(self) -> dict[str, Any]:
        """Returns a copy of all that the order depends on, besides the recipe and the rows."""
        return {"origin": self.origin, "history": list(map(copy, self.history))}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes back a `state`, which may have been stored as JSON. An empty one is that of step 0."""
        self.origin = Origin(*state.get("origin", ()))
        self.history = History(*map(copy, state.get("history", [{}] * 3)))
