"""Seeded properties of the graders that read an answer. Each case is built with its verdict known."""

import random
from decimal import Decimal

import pytest

from rl_dlm.rewards.grader import Grader

BOXES = [r"So $\boxed{{{}}}$.", r"\[ \boxed{{ {} }} \]", r"**\boxed{{{}}}**", "<answer>{}</answer>"]
STATEMENTS = ["The answer is {}.", "Final Answer: {}", "**Answer:** {}", "Thus, the answer is:\n{}", "#### {}"]
EMPHASES = ["{}", "**{}**", "*{}*", "`{}`", "${}$", r"\({}\)", "  {}  ", "{} ✅", "🎉 **{}** 🎉"]
OPENINGS = [
    "",
    "There are 3 cases, or 4 if we count zero.\n",
    "<think>Perhaps it is 17.</think>\n",
    "✨ Step 1: add.\n",
]
CLOSINGS = [
    "",
    "\nI hope this helps!",
    "\n\nLet me know if you want the other 2 methods. 😊",
    "\nThe answer is correct.",
]
UNITS = ["", " apples", " cm", " km/h", r"\text{ cm}^2", " dollars in total"]
# For each task: a row, its right answer, and a wrong one.
PROBLEMS = {
    "math": [
        ({"answer": gold}, right, wrong)
        for gold, right, wrong in [
            ("42", "42", "41"),
            ("-3", "-3", "3"),
            ("1250", "1,250", "1,25"),
            ("0.5", r"\frac{1}{2}", r"\frac{1}{3}"),
            ("R-r", "R - r", "r - R"),
            ("(1, 2)", "(1,2)", "(2,1)"),
            ("(2, 9]", r"2 < x \le 9", "2 < x < 9"),
            ("B", "(B)", "(C)"),
            ("yes", "Yes", "No"),
        ]
    ],
    "countdown": [({"nums": [3, 8, 2], "target": 22}, "3*8 - 2", "3*8 + 2")],
    "sudoku": [({"puzzle": "0204301001404020"}, "1234341221434321", "1234341221434312")],
}


@pytest.fixture(params=PROBLEMS)
def task(request, math_grader):
    return math_grader if request.param == "math" else Grader([request.param]), PROBLEMS[request.param]


def mistakes(grader, cases):
    rows, texts, _ = zip(*cases, strict=True)
    return [case for case, ours in zip(cases, grader.grade(rows, texts).correct, strict=True) if ours != case[2]][:5]


def test_decoration_never_changes_a_verdict(task):
    (grader, problems), rng, cases = task, random.Random(0), []
    for _ in range(1500):
        row, right, wrong = rng.choice(problems)
        value = rng.choice([right, wrong])
        written = value + rng.choice(UNITS) if row.get("answer") in ("42", "-3", "1250") else value
        marked = rng.choice(BOXES + STATEMENTS).format(rng.choice(EMPHASES).format(written))
        cases.append((row, rng.choice(OPENINGS) + marked + rng.choice(CLOSINGS), value == right))
    assert mistakes(grader, cases) == []


def test_a_second_different_answer_never_helps(task):
    (grader, problems), rng, cases = task, random.Random(1), []
    alternatives = [" or ", " Or ", " Alternatively, ", "\nOr maybe ", " It could also be ", " Otherwise, "]
    for _ in range(600):
        row, *values = rng.choice(problems)
        first, second = rng.sample(values, 2)
        box, marker = rng.choice(BOXES[1:]), rng.choice([*BOXES[1:], STATEMENTS[0]])
        texts = [
            marker.format(first) + rng.choice(alternatives) + rng.choice(BOXES[1:]).format(second),
            marker.format(first) + rng.choice([" ", "\n", "\n\n"]) + marker.format(second),
            box.format(first) + rng.choice([", ", " and ", " / "]) + box.format(second),
            rng.choice(BOXES + STATEMENTS).format(f"{first} or {second}"),
        ]
        cases += [(row, text, False) for text in texts]
    assert mistakes(grader, cases) == []


def test_a_correction_is_graded_alone(task):
    (grader, problems), rng, cases = task, random.Random(2), []
    corrections = ["\nWait, I misread it.\n", "\nNo, that counts a row twice.\n", "\nLet me check that again.\n"]
    for _ in range(600):
        row, right, wrong = rng.choice(problems)
        values = rng.choices([right, wrong], k=rng.randint(2, 3))
        text = rng.choice(corrections).join(rng.choice(BOXES + STATEMENTS).format(value) for value in values)
        cases.append((row, text + rng.choice(CLOSINGS), values[-1] == right))
    assert mistakes(grader, cases) == []


def test_a_changed_value_is_never_paid_however_close(math_grader):
    rng, cases = random.Random(3), []
    shapes = ["{}", r"{} \pi", "x + {}", "(1, {})", "[0, {})", r"\{{0, {}\}}", "x < {}", "y = {}x", "1:{}:3", r"{}\%"]
    shapes += [
        r"\sqrt{{{}}}",
        r"{} \times 10^{{-30}}",
        r"\begin{{pmatrix}} 1 \\ {} \end{{pmatrix}}",
        r"{} \text{{ cm}}",
    ]
    for shape in shapes * 4:
        numerator, denominator = rng.randint(1, 999), rng.choice([1, 2, 8, 1000])
        exact = Decimal(numerator) / denominator
        changed = exact + rng.choice([-1, 1]) * Decimal(10) ** -rng.randint(4, 22)
        row = {"answer": shape.format(rf"\frac{{{numerator}}}{{{denominator}}}")}
        cases += [(row, rf"\boxed{{{shape.format(value)}}}", value == exact) for value in (exact, changed)]
    assert mistakes(math_grader, cases) == []
