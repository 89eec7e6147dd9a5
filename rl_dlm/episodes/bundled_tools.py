"""The bundled tools: a calculator, and Python in the code reward's sandbox. The model reads their docstrings."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from functools import partial, wraps
from threading import Semaphore
from typing import Any

from rl_dlm.background import in_background
from rl_dlm.data.chats import Chat
from rl_dlm.episodes.calling import Running
from rl_dlm.errors import UserError
from rl_dlm.rewards.code.sandbox.launch import kill_seconds, start_worker
from rl_dlm.rewards.config import CodeOptions
from rl_dlm.rewards.workers import Pool, cores

MAX_EXPRESSION, MAX_BITS, DIGITS = 500, 1000, 12
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# A traceback would name the sandbox's own files, and the program's output is the one stream that is kept.
_REPORT_ERRORS = "__import__('sys').excepthook = lambda kind, error, _: print(f'{kind.__name__}: {error}')"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            first, second = _value(left), _value(right)
            if isinstance(sign, ast.Pow) and (second.denominator > 1 or abs(second) > MAX_BITS):
                raise ValueError(f"an exponent is a whole number up to {MAX_BITS}")
            if not second and isinstance(sign, ast.Div | ast.FloorDiv | ast.Mod):
                raise ZeroDivisionError("division by zero")
            value = Fraction(_OPERATORS[type(sign)](first, second))
        case _:
            raise ValueError("use only numbers, brackets and + - * / // % **")
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise ValueError("a number is too large")
    return value


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the operators + - * / // % **, such as (2 + 3) * 4.
    """
    if len(expression := str(expression).strip()) > MAX_EXPRESSION:
        raise ValueError(f"an expression has at most {MAX_EXPRESSION} characters")
    value = _value(ast.parse(expression, "expression", "eval").body)
    if value.denominator == 1:
        return str(value)
    return format(Context(DIGITS).divide(Decimal(value.numerator), value.denominator), "f")


def respond_with_calculator(messages: Chat) -> Chat | None:
    """Answers each `<<expression>>` in the model's turn, on a line of its own. A turn without one ends the episode."""

    def result(expression: str) -> str:
        try:
            return calculator(expression)
        except (ValueError, SyntaxError, ArithmeticError, RecursionError):
            return "error"

    expressions = re.findall("<<([^<>]*)>>", messages[-1]["content"])
    return [{"role": "user", "content": "\n".join(map(result, expressions))}] if expressions else None


class Sandbox:
    """Runs the programs of the tool `python`, each in a fresh process with an empty folder."""

    def __init__(self, options: CodeOptions, timeout: float) -> None:
        workers = options.workers or cores()
        self._timeout, self._free = timeout, Semaphore(workers)
        self._pool = Pool(partial(start_worker, options, timeout), workers)
        try:
            self.python("pass")
        except UserError as error:
            advice = "For the tool python, the code reward's options go in turns.sandbox."
            raise UserError(f"{error} {advice}") from None

    def python(self, code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program.
        """
        with self._free:
            (reply,) = self._pool.map([{"script": [_REPORT_ERRORS, str(code)]}], kill_seconds(self._timeout))
        if reply is None or reply["verdict"] != "passed":
            raise RuntimeError(reply["detail"] if reply else "the program ended its sandbox")
        return reply["detail"]

    @property
    def tool(self) -> Callable[..., Running]:
        """The tool `python`, which returns at once and runs the program when a worker is free."""

        @wraps(self.python)
        def start(code: str) -> Running:
            return Running(in_background(partial(self.python, code)))

        return start
