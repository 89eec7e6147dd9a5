import random
from fractions import Fraction
from itertools import permutations, product

import pytest

from rl_dlm.data.files import read_rows
from rl_dlm.errors import RewardError
from rl_dlm.rewards.grader import Grader
from rl_dlm.rewards.planning.sudoku_solver import solutions

PARTIAL = {"name": "sudoku", "options": {"partial": True}}
NINE = "".join(str((3 * row + row // 3 + column) % 9 + 1) for row in range(9) for column in range(9))


@pytest.fixture(scope="module")
def grids():
    """Every valid 4x4 grid, by brute force."""
    rows = ["".join(row) for row in permutations("1234")]
    bands = [a + b for a, b in product(rows, rows) if len(set(a[:2] + b[:2])) == 4]
    found = [a + b for a, b in product(bands, bands) if all(len(set((a + b)[c::4])) == 4 for c in range(4))]
    assert len(found) == 288
    return found


def fits(puzzle, grid):
    return all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))


def test_every_solution_of_the_ambiguous_puzzles_passes_and_no_other_grid(shared, grids):
    rows = read_rows(shared / "data/sudoku/4x4_test_sudoku.csv")
    ambiguous = [row for row in rows if sum(fits(row["puzzle"], grid) for grid in grids) > 1]
    assert len(ambiguous) == 124
    for row in ambiguous:
        grades = Grader(["sudoku"]).grade([row] * 288, [f"<answer>{grid}</answer>" for grid in grids])
        assert grades.correct == [fits(row["puzzle"], grid) for grid in grids]


@pytest.mark.parametrize(("puzzle", "count"), [("1234341200000000", 4), ("1000000000000000", 72), ("0" * 16, 288)])
def test_every_solution_of_a_puzzle_with_few_clues_passes_and_no_other_grid(grids, puzzle, count):
    latin_square = "1234234134124123"  # its rows and columns are valid, but not its boxes
    correct = Grader(["sudoku"]).grade([{"puzzle": puzzle}] * 289, [*grids, latin_square]).correct
    assert correct == [fits(puzzle, grid) for grid in grids] + [False]
    assert sum(correct) == count


def test_the_solver_finds_every_grid_unless_its_guesses_run_out(grids):
    assert sorted(solutions("0" * 16)) == grids
    assert 0 < len(list(solutions("0" * 16, max_guesses=20))) < 288


def test_partial_credit_is_the_fraction_of_blanks_that_match_the_nearest_solution(grids):
    rng = random.Random(0)
    for _ in range(200):
        solution, blanks = rng.choice(grids), rng.sample(range(16), rng.randint(1, 14))
        puzzle = "".join("0" if at in blanks else digit for at, digit in enumerate(solution))
        answer = "".join(rng.choice("01234") if clue == "0" else clue for clue in puzzle)
        best = max(sum(answer[at] == grid[at] for at in blanks) for grid in grids if fits(puzzle, grid))
        clue = next(at for at in range(16) if at not in blanks)
        cheat = solution[:clue] + str(int(solution[clue]) % 4 + 1) + solution[clue + 1 :]
        grades = Grader([PARTIAL]).grade([{"puzzle": puzzle}] * 3, [answer, cheat, puzzle])
        assert grades.total == pytest.approx([best / len(blanks), 0, 0])
        assert grades.correct == [best == len(blanks), False, False]


def test_nine_by_nine():
    puzzle = "".join("0" if at % 3 == 0 and at < 30 else digit for at, digit in enumerate(NINE))
    table = "\n".join(" ".join(NINE[at : at + 9]) for at in range(0, 81, 9))
    grades = Grader([PARTIAL]).grade([{"puzzle": puzzle}] * 2, [f"<answer>{table}</answer>", "9" + NINE[1:]])
    assert grades.total == pytest.approx([1, 0.9])


@pytest.mark.parametrize(
    "puzzle",
    [
        "0204301001404020",
        204301001404020,
        ".2.4 3.1. .14. 4.2.",
        [[0, 2, 0, 4], [3, 0, 1, 0], [0, 1, 4, 0], [4, 0, 2, 0]],
    ],
)
@pytest.mark.parametrize(
    "answer",
    [
        "1234341221434321",
        "1234\n3412\n2143\n4321<|eot_id|>",
        r"\boxed{\begin{matrix}1&2&3&4\\3&4&1&2\\2&1&4&3\\4&3&2&1\end{matrix}}",
    ],
)
def test_spellings_of_a_grid(puzzle, answer):
    assert Grader(["sudoku"]).grade([{"puzzle": puzzle}], [answer]).correct == [True]


@pytest.mark.parametrize(
    ("reward", "row", "cause"),
    [
        ("sudoku", {"puzzle": "2.04301E+14"}, "save the column as text"),
        ("sudoku", {"puzzle": "1100000000000000"}, "repeats a clue"),
        ("countdown", {"nums": [1, 2.5], "target": 3}, "not a whole number"),
        ("countdown", {"nums": [1, 2]}, "no `target`"),
    ],
)
def test_a_malformed_problem_is_refused_by_row(reward, row, cause):
    with pytest.raises(RewardError, match=f"row 1: .*{cause}"):
        Grader([reward]).check([row])


@pytest.mark.parametrize(
    ("answer", "correct"),
    [
        (r"\boxed{\left(10 - 4\right) \times 5}", True),
        (r"\boxed{\frac{10 - 4}{5}}", False),
        ("<answer>(10 - 4) * 5 = 30</answer>", True),
        ("<answer>(10 - 4) * 5 = 6 * 5 = 30</answer>", True),
        ("<answer>-(4 - 10) * 5</answer>", True),
        ("(10 - 4) * 5", True),
        ("<answer>(10 - 4) * 5 = 31</answer>", False),
        ("<answer>30</answer>", False),
        ("<answer>(1_0 - 4) * 5</answer>", False),
        ("<answer>(0xA - 4) * 5</answer>", False),
        ("<answer>(10 - 4) * 5 * 1</answer>", False),
        ("<answer>10 + 4 + 5, (10 - 4) * 5</answer>", False),
        ("I tried (10 - 4) * 5 and gave up.", False),
        ("<answer>" + "(" * 400 + "</answer>", False),
    ],
)
@pytest.mark.parametrize("row", [{"nums": [10, 4, 5], "target": 30}, {"input": "10,4,5", "output": "30"}])
def test_countdown_answers(row, answer, correct):
    assert Grader(["countdown"]).grade([row], [answer]).correct == [correct]


def test_countdown_agrees_with_exact_arithmetic():
    rng = random.Random(0)
    apply = {"+": Fraction.__add__, "-": Fraction.__sub__, "*": Fraction.__mul__, "/": Fraction.__truediv__}
    for _ in range(300):
        numbers = [rng.randint(1, 9) for _ in range(4)]
        text, value = str(numbers[0]), Fraction(numbers[0])
        for number, sign in zip(numbers[1:], rng.choices("+-*/", k=3), strict=True):
            text, value = f"({text} {sign} {number})", apply[sign](value, Fraction(number))
        rows = [{"nums": numbers, "target": int(value)}, {"nums": [*numbers, numbers[0]], "target": int(value)}]
        assert Grader(["countdown"]).grade(rows, [text] * 2).correct == [value.denominator == 1, False]
