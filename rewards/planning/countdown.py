"""The `countdown` reward: 1 for an expression that reaches the target with + - * / and each number once."""

import ast
import operator
import re
from fractions import Fraction
from typing import Any, NamedTuple

from rl_dlm.errors import RewardError, excerpt

from ..answers import respell, without_decoration, without_special_tokens
from ..base import FAIL, PASS, Outcome, TaskGrader
from ..cells import Row, cell
from ..final_answer import final_answers

_MAX_LENGTH = 500
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = [
    (r"\A\\(?:text\w*|mathbf)\{(.*)\}\Z", r"\1"),
    (r"\\(?:left|right|big|[,;! ()\[\]])|[$`]|\s", " "),
    (r"\\times|\\cdot|\\ast|[x\u00d7\u00b7\u22c5]", "*"),
    (r"\\div|\u00f7", "/"),
    (r"[\u2212\u2013]", "-"),
    (r"\[", "("),
    (r"\]", ")"),
]
_INNER_FRACTION = re.compile(r"\\[dt]?frac *\{([^{}]*)\} *\{([^{}]*)\}")


class Countdown(NamedTuple):
    numbers: list[int]
    target: int


class CountdownGrader(TaskGrader[Countdown]):
    name = "countdown"
    columns = "the columns `nums` and `target`"

    def read(self, row: Row) -> Countdown | None:
        numbers, target = cell(row, "nums", "numbers"), cell(row, "target", "output")
        if numbers is None:
            # The benchmark's own names, `input` and `output`, are common in other data too.
            numbers = cell(row, "input")
            if not re.fullmatch(r"[\d\s,\[\]]+", str(numbers)):
                return None
        if target is None:
            raise RewardError("it has numbers but no `target`.")
        if isinstance(numbers, str):
            numbers = re.findall(r"[^\s,;\[\]()]+", numbers)
        if not isinstance(numbers, list | tuple) or not numbers:
            raise RewardError(f"`nums` is {excerpt(numbers)}, not a list of whole numbers.")
        return Countdown(sorted(_integer(number, "nums") for number in numbers), _integer(target, "target"))

    def judge(self, problems: list[Countdown], texts: list[str]) -> list[Outcome]:
        return [PASS if _solves(problem, text) else FAIL for problem, text in zip(problems, texts, strict=True)]


def _integer(value: Any, column: str) -> int:
    match = re.fullmatch(r"([-+]?(?:\d{1,30}|\d{1,3}(?:,\d{3}){1,9}))(?:\.0*)?", str(value).strip())
    if not match:
        raise RewardError(f"`{column}` holds {excerpt(value)}, not a whole number.")
    return int(match[1].replace(",", ""))


def _is_expression(statement: str, _: str) -> bool:
    """A closing "the answer is 24" only repeats the target, and leaves the expression before it standing."""
    return re.match(r"[^a-z]*\d[\s)]*(?:[-+*/x\u00d7\u00f7]|\\[tcd])|\W*\\[dt]?frac", statement) is not None


def _solves(problem: Countdown, text: str) -> bool:
    """Whether every final answer reaches the target. A completion that is nothing but an expression needs no marker."""
    answers = [each.text.rstrip("!") if each.is_stated else each.text for each in final_answers(text, _is_expression)]
    answers = answers or [without_special_tokens(text)]
    return all(len(answer) <= _MAX_LENGTH and _reaches(problem, without_decoration(answer)) for answer in answers)


def _reaches(problem: Countdown, written: str) -> bool:
    written = respell(written, _SPELLINGS)
    while _INNER_FRACTION.search(written):
        written = _INNER_FRACTION.sub(r"((\1)/(\2))", written)
    written = written.strip().removesuffix(".")
    if not re.fullmatch(r"[0-9+*/()= -]+", written):
        return False
    try:
        # An equation counts if all of it is true, and its first or last side uses the numbers.
        sides = [_evaluate(ast.parse(side.strip(), mode="eval").body, problem) for side in written.split("=")]
    except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
        return False
    return all(value == problem.target for value, _ in sides) and any(
        sorted(used) == problem.numbers for _, used in (sides[0], sides[-1])
    )


def _evaluate(node: ast.expr, problem: Countdown) -> tuple[Fraction, list[int]]:
    """Evaluates an expression in exact fractions, and lists the numbers that it uses."""
    match node:
        case ast.Constant(int(number)):
            return Fraction(number), [number]
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))) if -number in problem.numbers:
            return Fraction(-number), [-number]
        case ast.UnaryOp(ast.USub(), operand):
            value, used = _evaluate(operand, problem)
            return -value, used
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            (first, first_used), (second, second_used) = _evaluate(left, problem), _evaluate(right, problem)
            return _OPERATORS[type(sign)](first, second), first_used + second_used
    raise SyntaxError("only + - * / and whole numbers are allowed")
