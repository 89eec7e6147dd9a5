"""Compares LaTeX answers with math-verify. As a script, it reads `[gold, answer, seconds]` and prints verdicts."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.core.function import AppliedUndef

_MEMORY = 2 << 30
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_GREEK = "alpha|beta|gamma|delta|(?:var)?(?:epsilon|phi)|z?eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|chi|psi|omega"
# The parser fails on many subscripts, and reads E, I and gamma as constants. math-verify folds Greek letters' case.
_AWKWARD_SYMBOL = re.compile(
    rf"(\\(?:(?i:{_GREEK})|ell|hbar)(?![a-zA-Z])|\\[a-zA-Z]+|[a-zA-Z])"
    r"(?:\s*_\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w))?"
)
_TEXT_OR_REST = re.compile(
    r"((?<!_\{)\\(?:text\w*|mbox|math\w+|begin|end)\{[^{}]*\})|(?:_\{\\|(?!\\(?:text|mbox|math|begin|end)).)+"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# Spellings that the parser refuses, or reads as something else.
_SPELLINGS: list[tuple[str, Any]] = [
    (r"\\(?:mathrm|text|operatorname)\s*\{\s*([ei])\s*\}", r"{\1}"),
    (r"\\(?:text\w*|mbox)\s*\{[^{}]*:\s*\}(?=\s*\S)", ""),  # a label
    (r"^([-+]?[\d.]+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\d*)\.(\d*)\\overline\{(\d+)\}", lambda match: sympy.latex(_repeating_decimal(*match.groups()))),
    (r"(?:\\?sqrt|√)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"√\s*(\d+(?:\.\d+)?|[a-z]|\{[^{}]*\})", r"\\sqrt{\1}"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    ("∞", r"\\infty "),
    ("±", r"\\pm "),
    ("°", r"^\\circ "),
    ("[\u00d7\u00b7]", r"\\times "),
    (r"\*\*", "^"),
    (r"\b(?:np|math)\.(?=[a-z])|(?<=\d)\.(?=\s*[-+*/)])", ""),
    (r"(?<![\\a-z])log(10|2)\(", r"\\log_{\1}("),
    (r"(?<=[a-zA-Z])(?<!\\int)(?<!\\sum)(?<!\\prod)(\^(?:\w|\{[^{}]*\}))(_(?:\w|\{[^{}]*\}))", r"\2\1"),
    (r"(?<![\\a-z])(exp|ln|log|(?:arc)?(?:sin|cos|tan))\(", r"\\\1("),
    (r"(?<![\\a-z])abs\(((?:[^()]|\([^()]*\))*)\)", r"|\1|"),
    (r"\^\s*([-+]\s*(?:[\d.]+|[a-z])|\((?:[^()]|\([^()]*\))*\))", r"^{\1}"),
    (r"\s+", " "),
]


def _repeating_decimal(whole: str, fixed: str, cycle: str) -> Any:
    head = int(whole + fixed or 0)
    return sympy.Rational(int(whole + fixed + cycle) - head, 10 ** len(fixed) * (10 ** len(cycle) - 1))


def _plain_symbol(match: re.Match[str]) -> str:
    """Gives a symbol that the parser would refuse or misread a name that it takes, and that no other symbol has."""
    letter, subscript = match.groups()
    is_symbol = len(letter) == 1 or re.fullmatch(rf"\\(?:(?i:{_GREEK})|ell|hbar)", letter)
    is_function = letter == r"\Gamma" and re.match(r"\s*(?:\\left)?\(", match.string[match.end() :])
    if not is_symbol or is_function or not (subscript or re.fullmatch(r"[EI]|\\gamma|\\[A-Z]\w+", letter)):
        return match[0]
    name = letter + "_" + re.sub(r"\\(?:text\w*|mathrm|operatorname|rm)\b|[\\{}\s]", "", subscript or "")
    return f" z_{{{int.from_bytes(name.encode())}}}"


def _normalise(latex: str) -> str:
    for spelling, plain in _SPELLINGS:
        latex = re.sub(spelling, plain, latex)
    return latex.strip()


@lru_cache(maxsize=4096)
def parse_latex(latex: str, is_real: bool) -> Any:
    """Parses the whole text as one sympy object, or returns None. math-verify's `parse` would take a number in it."""
    if re.search(r"(?<![\w^_}])\d+ \d", re.sub(r"\\[dt]?frac ?\d", "", latex)):
        return None  # the parser would add the two numbers up
    if sign := re.search(r"\\(?:pm|mp)(?![a-z])", latex):
        before, after = latex[: sign.start()], latex[sign.end() :]
        both = [parse_latex(f"{before}{each}{after}", is_real) for each in "+-"]
        if any(each is None or isinstance(each, sympy.MatrixBase) for each in both):
            return None
        return sympy.FiniteSet(
            *(one for each in both for one in (each if isinstance(each, sympy.FiniteSet) else [each]))
        )
    try:
        latex = normalize_latex(latex, _NORMALIZATION)
        latex = _TEXT_OR_REST.sub(lambda part: part[1] or _AWKWARD_SYMBOL.sub(_plain_symbol, part[0]), latex)
        return latex2sympy(
            latex, is_real=is_real, convert_degrees=False, normalization_config=None, conversion_config=_CONVERSION
        )
    except Exception:  # the parser raises plain Exceptions
        return None


def compare(gold: str, answer: str) -> str:
    """Returns "equal", "different", or "bad_gold" if the gold cannot be parsed."""
    gold, answer = _normalise(gold), _normalise(answer)
    is_real = not should_treat_as_complex(f"{gold} {answer}")  # for both, or their symbols would never be equal
    if (expected := parse_latex(gold, is_real)) is None:
        return "bad_gold"
    if gold == answer:
        return "equal"
    if (given := parse_latex(answer, is_real)) is None or not verify(expected, given, timeout_seconds=None):
        return "different"
    with suppress(Exception):
        # The parser reads a labelled interval as a call, and forgets which ends were open.
        if expected.has(AppliedUndef) and re.search(r"[\[\]]", gold + answer) and _brackets(gold) != _brackets(answer):
            return "different"
        if "%" not in gold + answer and differ(expected, given):
            return "different"
    return "equal"


def _brackets(latex: str) -> list[str]:
    return re.findall(r"[\[\]()]", latex)


def differ(first: Any, second: Any) -> bool:
    """Checks values that math-verify found equal against a relative tolerance, since its own is absolute."""
    if isinstance(first, sympy.Eq) != isinstance(second, sympy.Eq):
        return differ(*(each.rhs if isinstance(each, sympy.Eq) else each for each in (first, second)))
    if isinstance(first, sympy.Eq) and first.lhs == second.lhs:
        return differ(first.rhs, second.rhs)
    ours, theirs = _elements(first), _elements(second)
    if ours and len(ours) == len(theirs):
        if not isinstance(first, sympy.FiniteSet) and not isinstance(second, sympy.FiniteSet):
            return any(map(differ, ours, theirs))
        return any(all(_differ_numerically(one, other) for other in theirs) for one in ours)
    return _differ_numerically(first, second)


def _elements(value: Any) -> list[Any]:
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    return list(value) if isinstance(value, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase) else []


def _differ_numerically(first: Any, second: Any) -> bool:
    if not all(isinstance(each, sympy.Expr) for each in (first, second)) or first.free_symbols != second.free_symbols:
        return False
    point = {symbol: sympy.Rational(7 + 3 * at, 11) for at, symbol in enumerate(sorted(first.free_symbols, key=str))}
    a, b = (each.subs(point).doit().evalf(60) for each in (first, second))
    if not (a.is_finite and b.is_finite and a.is_number and b.is_number):
        return False
    rounded = first.has(sympy.Float) or second.has(sympy.Float)
    if not rounded and (a == 0 or b == 0) and sympy.simplify((first - second).doit()) == 0:
        return False
    return bool(abs(a - b) > (1e-4 if rounded else 1e-45) * max(abs(a), abs(b)))


def main() -> None:
    logging.disable()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    compare(r"\frac{x}{2}", "0.5x")  # the first call imports and builds much
    print(flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        # Nothing handles this signal, so it ends the process even inside C. It counts CPU time, whatever the load.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps({"verdict": compare(gold, answer)}), flush=True)


if __name__ == "__main__":
    main()
