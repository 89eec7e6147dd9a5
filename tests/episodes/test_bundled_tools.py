"""The calculator against Python's own arithmetic, and the tool `python` in real processes."""

import random
import time
from fractions import Fraction

import pytest

from rl_dlm.data.tasks.arithmetic import Arithmetic
from rl_dlm.episodes.bundled_tools import Sandbox, calculator, respond_with_calculator
from rl_dlm.rewards.config import CodeOptions


def test_the_calculator_is_exact():
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return f"<{rng.choice([rng.randint(1, 10**12), rng.randint(1, 999) / 100])}>"
        return (
            f"({rng.choice(['', '-'])}{expression(depth - 1)} {rng.choice(['+', '-', '*', '/', '%'])} {expression(0)})"
        )

    for text in (expression(rng.randint(1, 4)) for _ in range(200)):
        exact = eval(text.replace("<", "F('").replace(">", "')"), {"F": Fraction})
        result = Fraction(calculator(text.replace("<", "").replace(">", "")))
        assert result == exact if exact.denominator == 1 else abs(result - exact) <= abs(exact) / 10**11
    assert [calculator(text) for text in ("0.1 + 0.2", "2**-2", " 7 // 2 ", "10 / 4 * 2")] == ["0.3", "0.25", "3", "5"]


@pytest.mark.parametrize(
    "text",
    ["9**9**9", "(10**300)**1000", "1e999", "1/0", "0**-1", "2**0.5", "abs(1)", "x", "True", "1" * 501, "", "1 +"],
)
def test_the_calculator_refuses_at_once_what_is_no_arithmetic_or_too_large(text):
    started = time.monotonic()
    with pytest.raises((ValueError, SyntaxError, ArithmeticError)):
        calculator(text)
    assert respond_with_calculator([{"content": f"<<{text}>> and <<1+1>>"}])[0]["content"] == "error\n2"
    assert time.monotonic() - started < 1


def test_demonstrations_of_a_call_say_nothing_of_which_call_is_right():
    rows = Arithmetic(completion="random_call", train_rows=2000).generate("train", [])
    for row in rows:
        assert respond_with_calculator(row["completion"][:1]) == row["completion"][1:2]
    assert respond_with_calculator(rows[0]["completion"]) is None
    assert sum(row["completion"][-1]["content"] == row["answer"] for row in rows) == pytest.approx(500, abs=60)
    answers = {row["prompt"]: row["answer"] for row in Arithmetic(train_rows=2000).generate("train", [])}
    assert answers == {row["prompt"]: row["answer"] for row in rows}


def test_python_returns_what_a_program_prints_and_says_how_one_failed(tmp_path):
    python, secret = Sandbox(CodeOptions(), 0.5).python, tmp_path / "secret"
    secret.write_text("hidden")
    assert python("open('kept', 'w')\nprint(6 * 7, 'é')") == "42 é\n"
    assert python("import os\nprint(os.listdir())") == "[]\n"
    assert python("print('é' * 100_000, end='')") == "é" * 100_000
    faults = {
        "print(1)\n1 / 0": "^1\nZeroDivisionError: division by zero$",
        "1 +": "^SyntaxError",
        "while True: pass": "timeout",
        "while True: print('x' * 10**6)": "more than the output limit",
        f"print(open('{secret}').read())": "PermissionError|FileNotFoundError",
    }
    for code, message in faults.items():
        with pytest.raises(RuntimeError, match=message):
            python(code)
