"""The base classes of tasks. A task's fields are the recipe's `data.options`."""

import random
from collections.abc import Callable, Collection
from typing import ClassVar

from pydantic import Field

from rl_dlm.data.splits import Split, split_of
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row
from rl_dlm.section import Section

MAX_GENERATED_ROWS = 1_000_000
# This many useless draws in a row mean that the options allow next to no more problems.
_MAX_MISSES = 20_000


class Task(Section):
    """Says where a task's rows come from, and how they become prompts. This base class leaves rows as they are."""

    hub: ClassVar[dict[Split, dict[str, str]]] = {}
    """The default `train` and `test` sources, written as in a recipe."""
    has_prompt: ClassVar[bool] = True

    def read(self, row: Row) -> Row:
        """Converts a source's row to one whose `prompt` states the problem, with the graders' columns."""
        return row

    def template(self) -> str | None:
        """Returns the instruction around the problem, in the syntax of `data.template`."""
        return None


class GeneratedTask(Task):
    """A task that generates its own rows."""

    train_rows: int = Field(default=20_000, ge=1, le=MAX_GENERATED_ROWS)
    """Training rows to generate."""
    validation_rows: int = Field(default=500, ge=1, le=MAX_GENERATED_ROWS)
    """Validation rows to generate."""
    test_rows: int = Field(default=500, ge=1, le=MAX_GENERATED_ROWS)
    """Test rows to generate."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Which problems are drawn. No seed moves a problem from one split to another."""

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        """Generates a split's rows, in the form that `read` returns. None repeats a problem of `avoid`."""
        raise NotImplementedError

    def _row_count(self, split: Split) -> int:
        return {"train": self.train_rows, "validation": self.validation_rows, "test": self.test_rows}[split]

    def _generator(self, split: Split) -> random.Random:
        return random.Random(f"{split} {self.seed}")

    def _draw_distinct(
        self,
        draw: Callable[[random.Random], tuple[str, Row] | None],
        split: Split,
        excluded: Collection[str],
        problem: Callable[[str], str] = str,
    ) -> list[Row]:
        """Draws a split's rows, with distinct keys. `draw` returns a key and a row, or None to be called again.

        Keys that `problem` maps to the same text belong to the same split.
        """
        generator = self._generator(split)
        rows: dict[str, Row] = {}
        count, misses = self._row_count(split), 0
        while len(rows) < count:
            drawn = draw(generator)
            if drawn and drawn[0] not in rows and drawn[0] not in excluded and split_of(problem(drawn[0])) == split:
                rows[drawn[0]], misses = drawn[1], 0
            elif (misses := misses + 1) > _MAX_MISSES:
                raise self._too_few(len(rows), split)
        return list(rows.values())

    def _too_few(self, found: int, split: Split) -> UserError:
        return UserError(
            f"data.options gave only {found:,} distinct {split} problems of the {self._row_count(split):,} asked for. "
            f"Lower data.options.{split}_rows, or allow larger problems."
        )


class UngradableRow(UserError):
    """A row of a public data set has no gold, which its user cannot mend. Such rows are dropped and counted."""
