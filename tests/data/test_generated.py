import ast
import itertools
import json
import re
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.data.tasks.sudoku_puzzles import small_grids
from rl_dlm.errors import UserError
from rl_dlm.rewards.planning.sudoku_solver import solutions


def generate(task, split, count, eval=None, **options):
    options[f"{split}_rows"] = count
    config = DataConfig(task=task, eval=eval, options=options, eval_split=None if split == "train" else split)
    rows = load_rows(config, "train" if split == "train" else "eval")
    assert len(rows) == count
    return rows


def problem(row):
    return (*sorted(row["nums"]), row["target"]) if "nums" in row else row.get("puzzle", row["prompt"])


def digits(texts):
    return np.array([list(map(int, text)) for text in texts], np.int8)


def units(size):
    box = int(size**0.5)
    cells = np.arange(size * size).reshape(size, size)
    return np.concatenate([cells, cells.T, cells.reshape(box, box, box, box).swapaxes(1, 2).reshape(size, size)])


@pytest.fixture(scope="module")
def every_grid():
    """Every 4x4 grid, by brute force over its rows."""
    rows = np.array(list(itertools.permutations([1, 2, 3, 4])), np.int8)
    grids = rows[np.indices([24] * 4).reshape(4, -1).T].reshape(-1, 16)
    for unit in units(4)[4:]:
        grids = grids[(np.sort(grids[:, unit]) == [1, 2, 3, 4]).all(1)]
    return grids


def fits(puzzles, grids):
    """[puzzles, grids]: whether the grid keeps the puzzle's clues."""
    puzzles = digits(puzzles)[:, None]
    return ((puzzles == 0) | (puzzles == grids)).all(2)


@pytest.mark.parametrize(
    ("task", "count", "options"),
    [
        ("sudoku", 500, {}),
        ("sudoku", 4, {"size": 9}),
        ("countdown", 60, {"max_number": 12}),
        ("running_sum", 40, {"length": 4}),
    ],
)
def test_splits_are_distinct_repeatable_and_disjoint_across_seeds(task, count, options):
    seen = []
    for split in ("train", "validation", "test"):
        first, second = (generate(task, split, count, seed=seed, **options) for seed in (0, 1))
        assert first != second
        assert first[:3] == generate(task, split, 3, **options)
        assert len(set(map(problem, first))) == count
        seen.append({row["solution"] if task == "sudoku" else problem(row) for row in first + second})
    assert not any(a & b for a, b in itertools.combinations(seen, 2))


def test_the_default_test_rows_stay_the_same():
    """Published accuracies are comparable only while these hold."""
    firsts = [problem(generate(task, "test", 1)[0]) for task in ("sudoku", "countdown", "running_sum")]
    assert firsts == ["4320200014300010", (12, 31, 60, 17), "3203234303332311"]


@pytest.mark.parametrize(("blanks", "counts"), [(8, {8}), ([1, 12], set(range(1, 13)))])
def test_small_sudokus_have_exactly_one_solution(every_grid, blanks, counts):
    rows = generate("sudoku", "train", 2000, blanks=blanks, bare=True)
    fit = fits([row["prompt"] for row in rows], every_grid)
    assert (fit.sum(1) == 1).all()
    assert (every_grid[fit.argmax(1)] == digits(row["completion"] for row in rows)).all()
    assert {row["puzzle"].count("0") for row in rows} == counts


def test_large_sudokus_have_exactly_one_solution():
    """An integer program finds the solution that shares the fewest cells with ours."""
    one_digit = np.kron(np.eye(81), np.ones(9))
    once_each = np.kron(np.eye(81)[units(9)].sum(1), np.eye(9))
    rules = LinearConstraint(np.vstack([one_digit, once_each]), 1, 1)
    for row in generate("sudoku", "test", 4, size=9, blanks=[52, 55]):
        clues, ours = (np.eye(10)[digits([row[key]])[0], 1:].ravel() for key in ("puzzle", "solution"))
        assert 52 <= row["puzzle"].count("0") <= 55
        assert milp(ours, integrality=1, bounds=(clues, 1), constraints=rules).fun == pytest.approx(81)


def test_the_solver_finds_the_known_ambiguous_puzzles(shared, every_grid):
    assert (digits(small_grids()) == every_grid).all()
    rows = load_rows(DataConfig(task="sudoku", eval=str(shared / "data/sudoku/4x4_test_sudoku.csv")), "eval")
    assert sum(len(list(solutions(row["puzzle"]))) > 1 for row in rows) == 124


@pytest.mark.parametrize("name", ["4x4_test_sudoku.csv", "test_sudoku_split_new.csv"])
def test_training_grids_solve_no_puzzle_of_an_eval_file(shared, name):
    path = str(shared / "data/sudoku" / name)
    puzzles = [row["puzzle"] for row in load_rows(DataConfig(task="sudoku", eval=path), "eval")]
    grids = {row["solution"] for row in generate("sudoku", "train", 2000, eval=path)}
    assert not fits(puzzles, digits(grids)).any()


def test_an_eval_file_with_every_grid_is_refused(tmp_path):
    puzzles = ["0" + grid[1:] for grid in small_grids()]
    (tmp_path / "a.csv").write_text("\n".join(["puzzle", *puzzles]))
    with pytest.raises(UserError, match="use 200 of the 200 solution grids"):
        generate("sudoku", "train", 10, eval=str(tmp_path / "a.csv"), blanks=1)


@pytest.mark.parametrize("task", ["countdown", "running_sum"])
def test_training_rows_avoid_an_eval_file(tmp_path, task):
    rows = generate(task, "train", 50)
    saved = [row | {"nums": row["nums"][::-1]} if task == "countdown" else row for row in rows]
    (tmp_path / "a.json").write_text(json.dumps(saved))
    assert not set(map(problem, rows)) & set(map(problem, generate(task, "train", 50, eval=str(tmp_path / "a.json"))))


def test_test_rows_avoid_a_training_file(tmp_path):
    rows = generate("countdown", "test", 50)
    (tmp_path / "a.json").write_text(json.dumps(rows))
    config = DataConfig(task="countdown", train=str(tmp_path / "a.json"), options={"test_rows": 50})
    assert not set(map(problem, rows)) & set(map(problem, load_rows(config, "eval")))


def value(node):
    if isinstance(node, ast.Constant):
        return Fraction(node.value)
    method = {ast.Add: "__add__", ast.Sub: "__sub__", ast.Mult: "__mul__", ast.Div: "__truediv__"}[type(node.op)]
    return getattr(value(node.left), method)(value(node.right))


@pytest.mark.parametrize("numbers", [2, 3, 6])
def test_countdown_references_reach_the_target(numbers):
    for row in generate("countdown", "train", 200, numbers=numbers, max_number=30, max_target=50):
        [expression] = re.findall(r"\\boxed{(.*)}", row["completion"])
        assert value(ast.parse(expression, mode="eval").body) == row["target"] <= 50
        assert sorted(map(int, re.findall(r"\d+", expression))) == sorted(row["nums"])
        assert len(row["nums"]) == numbers and max(row["nums"]) <= 30


def test_no_order_of_a_held_out_sorting_problem_is_in_training_and_shuffled_answers_keep_the_digits():
    train, test = generate("sorting", "train", 5000, shuffled=True), generate("sorting", "test", 500)
    assert not {row["answer"] for row in train} & {row["answer"] for row in test}
    assert all(
        row["completion"] == row["answer"] == " ".join(sorted(filter(str.isdigit, row["prompt"]))) for row in test
    )
    assert all(sorted(row["completion"].split()) == row["answer"].split() for row in train)
    assert sum(row["completion"] == row["answer"] for row in train) < 0.04 * len(train)


def test_running_sum_alternates_copies_and_sums():
    rows = generate("running_sum", "test", 100)
    prompts, answers = (digits(row[key] for row in rows) for key in ("prompt", "answer"))
    assert prompts.shape == (100, 16) and prompts.max() == 4
    assert (answers[:, ::2] == prompts).all() and (answers[:, 1::2] == prompts.cumsum(1) % 5).all()
    assert all(row["completion"] == row["answer"] for row in rows)


def test_a_worked_sum_is_a_chain_of_true_equations_that_ends_in_the_total():
    for row in generate("running_sum", "test", 50, worked=True, length=5):
        steps = [re.split("[+=]", step) for step in row["answer"].split(",")]
        assert all(int(first) + int(second) == int(total) for first, second, total in steps)
        assert [steps[0][0], *(step[1] for step in steps)] == row["prompt"].split("+")
        assert int(steps[-1][2]) == sum(map(int, row["prompt"].split("+")))


def test_an_order_states_every_value_of_its_json_and_no_held_out_one_is_in_training():
    train, test = generate("orders", "train", 3000), generate("orders", "test", 300)
    assert not {row["answer"] for row in train} & {row["answer"] for row in test}
    for row in test:
        order = json.loads(row["completion"])
        assert list(order) == ["item", "colour", "count", "city", "day"] and row["completion"] == row["answer"]
        assert all(re.search(rf"\b{value}\b", row["prompt"]) for value in order.values())


def test_a_spaced_sudoku_has_a_word_for_each_cell():
    for row in generate("sudoku", "test", 5, bare=True, spaced=True):
        assert (row["prompt"].split(), row["completion"].split()) == (list(row["puzzle"]), list(row["solution"]))


@pytest.mark.parametrize(("task", "options"), [("sudoku", {"blanks": 1}), ("running_sum", {"length": 2})])
def test_asking_for_more_problems_than_exist_is_refused(task, options):
    with pytest.raises(UserError, match=r"Lower data\.options\.test_rows"):
        generate(task, "test", 1000, **options)
