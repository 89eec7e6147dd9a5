"""The `sudoku` reward: 4x4 and 9x9 grids, graded by the rules, so that every valid solution passes."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from math import isqrt
from operator import itemgetter, ne

from rl_dlm.errors import RewardError, excerpt

from ..answers import without_decoration, without_special_tokens
from ..base import FAIL, PASS, Outcome, Score, TaskGrader
from ..cells import Row, cell
from ..config import SudokuOptions
from ..final_answer import final_answers
from .sudoku_solver import is_consistent, solutions

_SEPARATORS = re.compile(r"""[\s,;:/|+&'"`$*\[\](){}\u2500-\u257f-]""")
_TABLE_MARKUP = re.compile(
    r"\\begin\{array\}\{[lcr| ]*\}|\\(?:begin|end)\{\w+\}|\\(?:hline|text\w*|mathbf|left|right)|\\|```\w*\n"
)
_BLANKS = str.maketrans("._", "00")
_MAX_SOLUTIONS = 1000  # above the 288 grids of size 4
_MAX_GUESSES = 200_000


class SudokuGrader(TaskGrader[str]):
    name = "sudoku"
    columns = "the column `puzzle`"

    def __init__(self, options: SudokuOptions) -> None:
        self._partial = options.partial

    def read(self, row: Row) -> str | None:
        puzzle = cell(row, "puzzle", "Puzzle")
        if puzzle is None:
            return None
        # A puzzle saved as a number has lost its leading blanks.
        return _read_puzzle(str(puzzle).zfill(16 if puzzle < 10**16 else 81) if type(puzzle) is int else str(puzzle))

    def judge(self, problems: list[str], texts: list[str]) -> list[Outcome]:
        return [self._score(puzzle, _read_grid(text)) for puzzle, text in zip(problems, texts, strict=True)]

    def _score(self, puzzle: str, grid: str) -> Score:
        clues = _clue_getter(puzzle)
        if len(grid) != len(puzzle) or clues(grid) != clues(puzzle):
            return FAIL
        if _is_solved(grid):
            return PASS
        if not self._partial or "0" not in puzzle:
            return FAIL
        wrong = min((sum(map(ne, grid, solution)) for solution in _solutions(puzzle)), default=None)
        return FAIL if wrong is None else Score(1 - wrong / puzzle.count("0"), False)


@lru_cache(maxsize=65_536)
def _read_puzzle(text: str) -> str:
    puzzle = _SEPARATORS.sub("", text).translate(_BLANKS)
    if not re.fullmatch(r"[0-4]{16}|[0-9]{81}", puzzle):
        raise RewardError(
            f"`puzzle` is {excerpt(text)}, not 16 digits up to 4 or 81 digits, with 0 for a blank. "
            "If a spreadsheet dropped its leading zeros or rounded it, save the column as text."
        )
    if not is_consistent(puzzle):
        raise RewardError(f"`puzzle` {puzzle} repeats a clue in a row, column or box, so it has no solution.")
    return puzzle


def _read_grid(text: str) -> str:
    """Returns the cells of the one final answer. A completion that is nothing but a grid needs no marker."""
    if text.isdigit():
        return text
    answers = final_answers(text, lambda statement, _: sum(map(str.isdigit, statement)) >= 16)
    grids = {_cells(each) for each in [answer.text for answer in answers] or [without_special_tokens(text)]}
    return grids.pop() if len(grids) == 1 else ""


def _cells(text: str) -> str:
    grid = without_decoration(_SEPARATORS.sub("", _TABLE_MARKUP.sub("", text)).replace("_", "0"))
    return (grid.removesuffix(".").removesuffix("!") if len(grid) in (17, 82) else grid).translate(_BLANKS)


@lru_cache(maxsize=4096)
def _clue_getter(puzzle: str) -> Callable[[str], object]:
    """Returns a function that picks from a grid the cells that hold this puzzle's clues."""
    cells = [index for index, clue in enumerate(puzzle) if clue != "0"]
    return itemgetter(*cells) if cells else len


@lru_cache(maxsize=4096)
def _is_solved(grid: str) -> bool:
    return set(grid) <= set("123456789"[: isqrt(len(grid))]) and is_consistent(grid)


@lru_cache(maxsize=4096)
def _solutions(puzzle: str) -> tuple[str, ...]:
    """Returns the puzzle's solutions, as far as a bounded search finds them."""
    return tuple(islice(solutions(puzzle, max_guesses=_MAX_GUESSES), _MAX_SOLUTIONS))
