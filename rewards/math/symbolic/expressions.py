"""Parses one LaTeX expression into exact sympy, and decides whether two are equal.

math-verify's parser drops or misreads much notation, so it gets only commands that are known to be safe, and symbols
that it would misread get other names. Any other formula is left unparsed, and equals only the same notation.
"""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted
from sympy.core.function import AppliedUndef

from ...answers import respell

_MIN_DIGITS = 6  # of a decimal that stands for a number with no finite decimal
_FLOAT_ERROR = sympy.Rational(1, 10**15)
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_GREEK = "alpha|beta|gamma|delta|(?:var)?(?:epsilon|phi)|z?eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|chi|psi|omega"
_TRIGONOMETRIC = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?"
_SAFE_COMMAND = re.compile(
    rf"(?i:{_GREEK})|{_TRIGONOMETRIC}|[cdt]?frac|[dt]?binom|choose|over|sqrt|pi|infty|cdot|times|div|exp|ln|log|max|min|sum|prod"
    r"|[lr](?:floor|ceil|vert)|left|right|text\w*|math(?:rm|it|bf)|boldsymbol|vec|hat|bar|overline|d?dot|tilde|begin|end"
)
_UNSAFE = re.compile(
    r"(?<![\w^_}])\d+ \d"  # the parser would add the two numbers up
    r"|!!|['\"=<>]|\.\.\.|,[^()]*\]|\[[^()]*,|frac\{d[^{}]*\}\{d|\\times.*\\(?:vec|mathbf|boldsymbol|hat)"
)
_TRANSPOSE = re.compile(r"[^e\d]\^\s*\{?\s*(?:[TH]\b|\\(?:top|intercal|(?:mathrm|text)\{T))")
# The parser fails on many subscripts, drops primes, and reads E, I and gamma as constants.
_AWKWARD_SYMBOL = re.compile(
    rf"(\\(?:(?i:{_GREEK})|ell|hbar)(?![a-zA-Z])|\\[a-zA-Z]+|[a-zA-Z])"
    r"(?:\s*_\s*(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w))?('*)"
)
_TEXT_OR_REST = re.compile(
    r"((?<!_\{)\\(?:text\w*|mbox|math\w+|begin|end)\{[^{}]*\})|(?:_\{\\|(?!\\(?:text|mbox|math|begin|end)).)+"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DECIMAL = re.compile(r"([-+]?\d*\.\d+)(?: ?\\(?:times|cdot) ?10 ?\^ ?\{?([-+]?\d{1,4})\}?)?")
# Spellings that the parser refuses, or reads as something else.
_SPELLINGS: list[tuple[str, Any]] = [
    (r"\\(?:mathrm|text|operatorname)\s*\{\s*([ei])\s*\}", r" \1 "),
    (r"\^\s*\{?((?:\\prime\s*)+)\}?", lambda match: "'" * match[1].count("prime")),
    (r"^([-+]?[\d.]+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (
        r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?((?<=\{)\d+(?=\})|\d)\}?",
        lambda match: sympy.latex(_repeating_decimal(*match.groups())),
    ),
    (r"(?:\\?sqrt|√)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"√\s*(\d+(?:\.\d+)?|[a-z]|\{[^{}]*\})", r"\\sqrt{\1}"),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    ("∞", r"\\infty "),
    (r"([\d.]+)\s*(?:°|\^\s*\{\s*\\circ\s*\}|\^\s*\\circ)", r"\\frac{\1 \\pi}{180}"),
    ("[\u00d7\u00b7]", r"\\times "),
    (r"\*\*", "^"),
    (r"\b(?:np|math)\.(?=[a-z])|(?<=\d)\.(?=\s*[-+*/)])", ""),
    (r"(?<![\\a-z])log(10|2)\(", r"\\log_{\1}("),
    (r"(?<=[a-zA-Z])(?<!\\sum)(?<!\\prod)(\^(?:\w|\{[^{}]*\}))(_(?:\w|\{[^{}]*\}))", r"\2\1"),
    (r"(?<![\\a-z])(exp|ln|log|max|min|(?:arc)?(?:sin|cos|tan))\(", r"\\\1("),
    (r"\\(max|min)\s*\\\{(.*?)\\\}", r"\\\1(\2)"),
    (r"(?:\\operatorname\{|\\text\{|\\|(?<![a-z]))(gcd|lcm)\}?\s*\(", r"\\text{\1}("),  # the parser's gcd(a, b) is 1
    (r"(?<![\\a-z])abs\(((?:[^()]|\([^()]*\))*)\)", r"|\1|"),
    (r"\^\s*([-+]\s*(?:[\d.]+|[a-z])|\((?:[^()]|\([^()]*\))*\)|\d[\d.]+)", r"^{\1}"),
    (r"((?<![_^\d])\d+|\))\s*(?=\((?:[\d\s{}/.]|\\[dt]?frac)+\))", r"\1 \\cdot "),  # the parser's 2(3) is 5
    (r"\s+", " "),
]
_ORDERLESS = {r"\text{gcd}": sympy.gcd_list, r"\text{lcm}": sympy.lcm_list}


def _repeating_decimal(whole: str, fixed: str, cycle: str) -> Any:
    head = int(whole + fixed or 0)
    return sympy.Rational(int(whole + fixed + cycle) - head, 10 ** len(fixed) * (10 ** len(cycle) - 1))


def _plain_symbol(match: re.Match[str]) -> str:
    """Gives a symbol that the parser would refuse or misread a name that it takes, and that no other symbol has."""
    letter, subscript, primes = match.groups()
    is_symbol = len(letter) == 1 or re.fullmatch(rf"\\(?:(?i:{_GREEK})|ell|hbar)", letter)
    is_function = letter == r"\Gamma" and re.match(r"\s*\(", match.string[match.end() :])
    is_awkward = subscript or primes or re.fullmatch(r"[EIHT]|\\(?:gamma|ell|hbar|[A-Z]\w+)", letter)
    if not is_symbol or is_function or not is_awkward:
        return match[0]
    name = letter + "_" + re.sub(r"\\(?:text\w*|mathrm|operatorname|rm)\b|[\\{}\s]", "", subscript or "") + primes
    return f" z_{{{int.from_bytes(name.encode())}}}"


def _respell(latex: str) -> str:
    return respell(latex, _SPELLINGS).strip()


@lru_cache(maxsize=4096)
def parse(latex: str) -> Any:
    """Parses the whole text as one expression or matrix, with decimals as exact fractions, or returns None."""
    if _TRANSPOSE.search(latex):
        return None  # sympy would let the matrices commute
    latex = _TEXT_OR_REST.sub(lambda part: part[1] or _AWKWARD_SYMBOL.sub(_plain_symbol, part[0]), _respell(latex))
    commands = re.findall(r"\\([a-zA-Z]+)", latex.replace("\\\\", " "))
    if _UNSAFE.search(re.sub(r"\\[dt]?frac ?\d", "", latex)) or not all(map(_SAFE_COMMAND.fullmatch, commands)):
        return None
    latex = re.sub(r"(\d*)\.(\d+)", lambda at: rf"\frac{{{int(at[1] + at[2])}}}{{{10 ** len(at[2])}}}", latex)
    try:
        value = latex2sympy(
            normalize_latex(latex, _NORMALIZATION),
            is_real=True,
            normalization_config=None,
            conversion_config=_CONVERSION,
        )
    except Exception:  # the parser raises plain Exceptions
        return None
    if not isinstance(value, sympy.Expr | sympy.MatrixBase):
        return None
    value = value.replace(lambda call: isinstance(call, AppliedUndef) and call.name in _ORDERLESS, _orderless_call)
    value = value.subs(sympy.Symbol("i", real=True), sympy.I) if "i" in latex else value
    return value.doit()


def _orderless_call(call: Any) -> Any:
    arguments = [argument.doit() for argument in call.args]
    if all(argument.is_Integer for argument in arguments):
        return _ORDERLESS[call.name](arguments)
    return call.func(*sympy.ordered(arguments))


def is_constant(latex: str) -> bool:
    """Whether the text is an expression with no variable. A lone `e`, `i` or `\\pi` may also be a name."""
    return bool(re.search(r"\d|infty|∞", latex)) and (value := parse(latex)) is not None and not value.free_symbols


def same_expression(gold: str, answer: str) -> bool:
    """Whether two expressions have one value. If only one is a percentage, it may stand for 35 or for 0.35."""
    bare = [re.sub(r"\s*\\?%\Z", "", each) for each in (gold, answer)]
    percentages = [each != whole for each, whole in zip(bare, (gold, answer), strict=True)]
    first, second = map(parse, bare)
    if first is None or second is None:
        return False
    scales = [1] if percentages[0] == percentages[1] else [1, 100 if percentages[0] else sympy.Rational(1, 100)]
    return any(
        same_value(first, second * scale) or _rounds_to(first / scale, bare[1]) or _rounds_to(second * scale, bare[0])
        for scale in scales
    )


def same_value(first: Any, second: Any) -> bool:
    """Whether two sympy values are equal. One point shows quickly that they are not, however close they are."""
    if first.is_Matrix or second.is_Matrix:
        shapes = [getattr(each, "shape", None) for each in (first, second)]
        return shapes[0] == shapes[1] and all(map(same_value, first, second))
    if first == second or (difference := first - second) == 0:
        return first is not sympy.nan and first is not sympy.zoo
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 3 * at, 11) for at, symbol in enumerate(symbols)}
    try:
        there = difference.subs(point).evalf(15, strict=True, maxn=2 * sympy.count_ops(difference) + 300)
        if there.is_number and there != 0:
            return False
    except PrecisionExhausted:
        pass
    return sympy.expand(difference) == 0 or verify(difference, sympy.S.Zero, timeout_seconds=None)


def _rounds_to(value: Any, latex: str) -> bool:
    """Whether the text is a decimal of enough digits, and the correct rounding of a value with no finite decimal."""
    match = _DECIMAL.fullmatch(_respell(latex))
    if not match or value.is_Matrix or not (value.is_number and value.is_real):
        return False
    decimal = Decimal(f"{match[1]}e{match[2] or 0}")
    _, digits, exponent = decimal.as_tuple()
    is_finite = value.is_Rational and 10 ** value.q.bit_length() % value.q == 0
    error = abs(value - sympy.Rational(*decimal.as_integer_ratio()))
    allowed = max(sympy.Integer(10) ** exponent / 2, abs(value) * _FLOAT_ERROR)
    return len(digits) >= _MIN_DIGITS and not is_finite and bool(error <= allowed)
