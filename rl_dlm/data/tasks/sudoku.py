"""The `sudoku` task: 4x4 and 9x9 puzzles with one solution each. Splits are disjoint by solution grid."""

import itertools
import math
import re
from collections.abc import Collection
from typing import Literal, Self

from pydantic import model_validator

from rl_dlm.data.cells import required_text
from rl_dlm.data.rows import is_blank
from rl_dlm.data.splits import Split, digest, split_of
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.data.tasks.sudoku_puzzles import blank_cells, small_grids, small_puzzles
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.planning.sudoku_solver import is_consistent, solutions

# The 288 grids, in the order of their digests.
_SMALL_SPLITS = {"train": slice(0, 200), "validation": slice(200, 232), "test": slice(232, 288)}
# A 9x9 puzzle may have countless solutions, but drawing any given one again is as good as impossible.
_MAX_SOLUTIONS = 288
# No 4x4 puzzle with fewer than 4 clues has one solution. Random 9x9 puzzles rarely get past 55 blanks.
_MAX_BLANKS = {4: 12, 9: 55}


class Sudoku(GeneratedTask):
    size: Literal[4, 9] = 4
    """Cells in a row."""
    blanks: int | tuple[int, int] | None = None
    """Blank cells, or `[fewest, most]`. By default 8 of 16, or 40 of 81."""
    bare: bool = False
    """The prompt is the puzzle's digits alone, and the completion the solution's."""
    spaced: bool = False
    """A space comes before each cell, since some tokenizers would otherwise join several cells in one token."""

    @property
    def blank_counts(self) -> range:
        blanks = {4: 8, 9: 40}[self.size] if self.blanks is None else self.blanks
        low, high = (blanks, blanks) if isinstance(blanks, int) else blanks
        return range(low, high + 1)

    @model_validator(mode="after")
    def _check_blanks(self) -> Self:
        counts, limit = self.blank_counts, _MAX_BLANKS[self.size]
        if not counts or counts[0] < 1 or counts[-1] > limit:
            raise ValueError(f"blanks must be from 1 to {limit} at size {self.size}: a number, or [fewest, most]")
        return self

    def read(self, row: Row) -> Row:
        puzzle = _read_grid(row, "puzzle")
        if is_blank(row.get("solution")):
            return row | {"prompt": self._prompt(puzzle), "puzzle": puzzle}
        solution = _read_grid(row, "solution")
        if not re.fullmatch(puzzle.replace("0", "[1-9]"), solution):
            raise UserError(f"the solution {solution} does not complete the puzzle {puzzle}.")
        own_completion = {"completion": row["completion"]} if "completion" in row else {}
        return row | self._solved_row(puzzle, solution) | own_completion

    def template(self) -> str | None:
        if self.bare:
            return None
        return (
            "{prompt}\n\nReason step by step, and put the solved grid, as digits in the same order, "
            "between <answer> and </answer>."
        )

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        puzzles = {row["puzzle"] for row in avoid if len(row["puzzle"]) == self.size**2}
        grids = {grid for puzzle in puzzles for grid in itertools.islice(solutions(puzzle), _MAX_SOLUTIONS)}
        pairs = self._draw_small(split, grids) if self.size == 4 else self._draw_large(split, grids)
        return [self._solved_row(puzzle, solution) for puzzle, solution in pairs]

    def _solved_row(self, puzzle: str, solution: str) -> Row:
        completion = self._written(solution) if self.bare else f"<answer>{self._written(solution)}</answer>"
        return {"prompt": self._prompt(puzzle), "completion": completion, "puzzle": puzzle, "solution": solution}

    def _written(self, grid: str) -> str:
        return "".join(f" {digit}" for digit in grid) if self.spaced else grid

    def _prompt(self, puzzle: str) -> str:
        if self.bare:
            return self._written(puzzle)
        size = math.isqrt(len(puzzle))
        box = math.isqrt(size)
        return (
            f"Solve this {size}x{size} Sudoku. It is written row by row, with 0 for a blank:\n{self._written(puzzle)}\n"
            f"Every row, column and {box}x{box} box must hold each digit from 1 to {size} once."
        )

    def _draw_small(self, split: Split, used_grids: Collection[str]) -> list[tuple[str, str]]:
        """Draws 4x4 puzzles with their solutions, from all of the split's grids but `used_grids`."""
        count = self._row_count(split)
        grids = sorted(small_grids(), key=digest)[_SMALL_SPLITS[split]]
        free = [grid for grid in grids if grid not in used_grids]
        streams = [small_puzzles(free, blanks, (self.seed, blanks)) for blanks in self.blank_counts]
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*streams))
        pairs = list(itertools.islice(filter(None, in_turn), count))
        if len(pairs) < count and len(free) < len(grids):
            raise UserError(
                f"Your own rows use {len(grids) - len(free)} of the {len(grids)} solution grids of the {split} split. "
                f"The rest have {len(pairs):,} puzzles. Lower data.options.{split}_rows, "
                "or give both data.train and data.eval."
            )
        if len(pairs) < count:
            raise self._too_few(len(pairs), split)
        return pairs

    def _draw_large(self, split: Split, used_grids: Collection[str]) -> list[tuple[str, str]]:
        """Draws 9x9 puzzles with their solutions, none of which is in `used_grids`."""
        generator, counts = self._generator(split), self.blank_counts
        puzzles: dict[str, str] = {}
        while len(puzzles) < self._row_count(split):
            grid = next(solutions("0" * 81, generator))
            # Renaming the digits gives another grid, for far less than a search costs.
            while split_of(grid) != split or grid in used_grids:
                grid = grid.translate(str.maketrans("123456789", "".join(generator.sample("123456789", 9))))
            if puzzle := blank_cells(grid, counts[len(puzzles) % len(counts)], generator):
                puzzles[puzzle] = grid
        return list(puzzles.items())


def _read_grid(row: Row, column: str) -> str:
    text = required_text(row, column)
    grid = re.sub(r"[\s,\[\]]", "", text).replace(".", "0")
    if not re.fullmatch("[0-4]{16}|[0-9]{81}", grid):
        raise UserError(
            f"{column!r} must be 16 digits from 0 to 4, or 81 from 0 to 9, not {text!r:.100}. "
            "Save the column as text: as a number it loses digits, leading zeros first."
        )
    if not is_consistent(grid):
        raise UserError(f"the {column} {grid} has a digit twice in a row, column or box.")
    return grid
