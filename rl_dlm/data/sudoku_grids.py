"""Solving and making Sudoku puzzles. A grid is its digits row by row, with 0 for a blank."""

import functools
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np


@functools.cache
def _units(cells: int) -> list[tuple[int, int, int]]:
    """Each cell's row, column and box, numbered in one range."""
    size = math.isqrt(cells)
    box = math.isqrt(size)
    return [(r, size + c, 2 * size + r // box * box + c // box) for r in range(size) for c in range(size)]


def _used_digits(puzzle: str) -> list[int] | None:
    """A bit set of the digits in each unit, or None if a unit has one twice."""
    used = [0] * (3 * math.isqrt(len(puzzle)))
    for digit, (row, column, box) in zip(puzzle, _units(len(puzzle)), strict=True):
        if digit != "0":
            bit = 1 << int(digit)
            if bit & (used[row] | used[column] | used[box]):
                return None
            used[row] |= bit
            used[column] |= bit
            used[box] |= bit
    return used


def is_consistent(puzzle: str) -> bool:
    return _used_digits(puzzle) is not None


def solutions(puzzle: str, generator: random.Random | None = None) -> Iterator[str]:
    """Every solution, by backtracking on the cell with the fewest candidates. A generator shuffles their order."""
    size, units, grid = math.isqrt(len(puzzle)), _units(len(puzzle)), list(puzzle)

    def search(blanks: list[int], used: list[int]) -> Iterator[str]:
        if not blanks:
            yield "".join(grid)
            return
        best, taken, most = 0, 0, -1
        for index in blanks:
            row, column, box = units[index]
            seen = used[row] | used[column] | used[box]
            if (count := seen.bit_count()) > most:
                best, taken, most = index, seen, count
                if count >= size - 1:
                    break
        digits = [digit for digit in range(1, size + 1) if not taken >> digit & 1]
        if generator and len(digits) > 1:
            generator.shuffle(digits)
        rest = [index for index in blanks if index != best]
        for digit in digits:
            grid[best], after = str(digit), used.copy()
            for unit in units[best]:
                after[unit] |= 1 << digit
            yield from search(rest, after)

    if (used := _used_digits(puzzle)) is not None:
        yield from search([index for index, digit in enumerate(puzzle) if digit == "0"], used)


def dig(grid: str, blanks: int, generator: random.Random) -> str | None:
    """Blanks cells in random order while the solution stays unique. None if it cannot reach `blanks`."""
    puzzle, units = grid, _units(len(grid))
    used = _used_digits(grid) or []
    digits = range(1, math.isqrt(len(grid)) + 1)
    for index in generator.sample(range(len(grid)), len(grid)):
        row, column, box = units[index]
        taken = used[row] | used[column] | used[box]
        rivals = (f"{puzzle[:index]}{digit}{puzzle[index + 1 :]}" for digit in digits if not taken >> digit & 1)
        if not any(next(solutions(rival), None) for rival in rivals):
            puzzle = f"{puzzle[:index]}0{puzzle[index + 1 :]}"
            for unit in units[index]:
                used[unit] ^= 1 << int(grid[index])
            if puzzle.count("0") == blanks:
                return puzzle
    return None


@functools.cache
def small_grids() -> list[str]:
    """All 288 solved 4x4 grids."""
    return sorted(solutions("0" * 16))


def small_puzzles(grids: Sequence[str], blanks: int, seed: Sequence[int]) -> Iterator[tuple[str, str]]:
    """Every 4x4 puzzle whose only solution is one of `grids`, with that solution, once each and in random order.

    A puzzle has a second solution exactly when some other grid differs from its own only in blank cells. With sets
    of cells as 16-bit masks, that is one vectorised test.
    """
    if not grids:
        return
    own, every = (np.array([list(grid.encode()) for grid in group], np.uint8) for group in (grids, small_grids()))
    bits = 1 << np.arange(16, dtype=np.uint16)
    differences = np.sort((own[:, None] != every) @ bits)[:, 1:]  # [grids, 287], without the grid itself
    masks = np.flatnonzero(np.bitwise_count(np.arange(1 << 16)) == blanks).astype(np.uint16)
    # RandomState, since its stream is the same in every NumPy release.
    order = np.random.RandomState(list(seed)).permutation(len(grids) * len(masks))
    for start in range(0, len(order), 2048):
        which, mask_index = np.divmod(order[start : start + 2048], len(masks))
        mask = masks[mask_index, None]
        unique = (differences[which] & ~mask).all(axis=1)
        for index, puzzle in zip(which[unique], np.where(mask & bits, ord("0"), own[which])[unique], strict=True):
            yield puzzle.tobytes().decode(), grids[index]
