"""Compares an answer with a gold by the gold's kind: a set, a tuple, an interval, a ratio or an equation.

Each is taken apart as text, since the parser confuses them with each other. Its parts are compared like whole answers.
"""

import re
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise, product
from typing import Any

import sympy

from ...answers import respell
from ..plain import compare_plain, notation
from ..reading import read
from .expressions import is_constant, parse, same_expression, same_value

_MAX_SIGNS = 4  # plus-or-minus signs in one member of a set
_SPELLINGS: list[tuple[str, Any]] = [
    (r"\\(?:left|right|[bB]igg?[lr]?)\b\.?", ""),
    (r"\\(?:text\w*|mbox)\s*\{[^{}]*:\s*\}(?=\s*\S)", ""),  # a label
    (r",? ?(?:\\text\{ ?for all ?\}|for all|\\forall) ?[a-z](?: ?\\in ?\\mathbb ?\{?[A-Z]\}?)?\Z", ""),
    (r"\A(?:\\text\{)?[Aa]ll real numbers\}?\Z", r"\\mathbb{R}"),
    (r",?\s*(?:\\(?:text\w*|mbox|mathrm)\s*\{\s*(or|and)\s*\}|(?<![\\a-zA-Z])(or|and)\b)", r" \1\2 "),
    (r"\\(?:lor|vee)\b", " or "),
    (r"\\(?:land|wedge)\b", " and "),
    (r"\\le(?:q|qslant)?(?![a-z])|<=|⩽", "≤"),
    (r"\\ge(?:q|qslant)?(?![a-z])|>=|⩾", "≥"),
    (r"\\neq?(?![a-z])|\\not ?(?:=|\\in\b)|!=(?!.*!)", "≠"),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\\in(?![a-z])|∈", "="),
    (r"\\approx", "≈"),
    (r"\\cup(?![a-z])|(?<=[)\]]) ?U ?(?=[(\[])", "\u222a"),
    (r"\\pm(?![a-z])", "±"),
    (r"\\mp(?![a-z])", "∓"),
    (r"\\(?:emptyset|varnothing)|∅", r"\\{\\}"),
    (r"\\mathbb ?\{?R\}?(?![\^_])|\u211d", r"(-\\infty, \\infty)"),
    (r"\\langle", "⟨"),
    (r"\\rangle", "⟩"),
    (r"\\\{ ?[a-z](?: ?= ?\(-\\infty, \\infty\))? ?(?:\\mid|[|:])([^{}]*[<>≤≥≠][^{}]*)\\\}", r"\1"),  # {x | x > 0}
    (r"\A[\d,. -]*, [\d,. -]*\Z", lambda numbers: re.sub(r",(?=\d{3}\b)", "", numbers[0])),  # 1,000, 2,000
    (r"\\colon\b", ":"),
    (r"\\\\\[\d+\w\w\]", r"\\\\"),
    (r"\A\\begin\{[pb]matrix\}([^&]*?)(?:\\\\ ?)?\\end\{[pb]matrix\}\Z", lambda at: f"({at[1]})".replace("\\\\", ",")),
]
_INEQUALITY = "[<>≤≥≠]"
_FLIPPED = str.maketrans("<>≤≥", "><≥≤")
_NAME = re.compile(r"(?![\d.])(?:[^-+^/]|\^\{?[-\w*]+\}?(?=\s*\())+")


def equal(gold: str, answer: str) -> bool:
    """Whether an answer, or a part of one, says the same as the gold."""
    expected, given = read(gold.strip()), read(answer.strip())
    if (verdict := compare_plain(expected, given)) is not None:
        return verdict
    return equal_values(expected.value, given.value)


def equal_values(gold: str, answer: str) -> bool:
    """Compares two values that are already read, and that `compare_plain` could not settle."""
    gold, answer = _respell(gold), _respell(answer)
    if re.search(rf"{_INEQUALITY}|\u222a|\\setminus", gold + answer):
        (expected, name), (given, given_name) = _real_set(gold), _real_set(answer)
        if expected is not None:
            return given is not None and len({name, given_name} - {""}) < 2 and _same_sets(expected, given)
        if (" or " in gold) != (" or " in answer):
            return False
    golds, answers = _members(gold), _members(answer)
    if golds == [gold] and answers == [answer]:
        return _equal_items(gold, answer)
    if len(golds) == 1:
        if len(answers) > 1 and (items := _bracketed(golds[0], "()")) and _split(answer, ",") == answers:
            coordinates = sorted(answers, key=lambda each: each[: each.find("=") + 1])  # y = 2, x = 1
            return _in_order(items, coordinates) or all(equal(golds[0], each) for each in answers)
        return bool(answers) and all(equal(golds[0], each) for each in answers)
    if len({_split(each, "=")[0] for each in golds if "=" in each}) > 1 and not all("=" in each for each in answers):
        return _in_order(golds, _bracketed(_split(answer, "=")[-1], "()") or answers)  # x = 1, y = 2
    return _in_any_order(golds, answers, equal)


def _respell(text: str) -> str:
    return " ".join(respell(text, _SPELLINGS).split())


def _split(text: str, separator: str) -> list[str]:
    """Splits a text at the separators that stand outside all brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"([(\[{{⟨]|\\begin)|([)\]}}⟩]|\\end)|{separator}", text):
        if token[1] or token[2]:
            depth += 1 if token[1] else -1
        elif depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _bracketed(text: str, *pairs: str) -> list[str]:
    """Returns the items of a text such as `(1, 2)`, if it has several and one of these pairs of brackets."""
    if text[:1] + text[-1:] not in pairs:
        return []
    items = _split(text[1:-1], "[,;]")
    is_one_pair = _split(f"{text[1:-1]},", r"[,)\]]")[-1] == "" and not re.match(r"[^(\[]*[)\]]", text[1:-1])
    return items if len(items) > 1 and is_one_pair else []


def _members(text: str) -> list[str]:
    """Lists the members of a set, written in braces, with commas or with ±. Any other value is its only member."""
    members = _split(text, "[,;]| or | and ")
    if len(members) == 1 and (braces := re.fullmatch(r"(?:[^={]+= ?)?\\?\{(.*?)\\?\}", text)):
        inside = _split(braces[1], "[,;]")
        if _split(f"{braces[1]},", ",")[-1] == "" and not re.match(r"[^{]*\}", braces[1]):
            members = [f"{{{each}}}" if r"\choose" in each else each for each in inside if each]
    return [each for member in members for each in _with_each_sign(member)]


def _with_each_sign(text: str) -> list[str]:
    if "∓" in text:
        return [text.translate(str.maketrans("±∓", signs)) for signs in ("+-", "-+")]
    if text.count("±") > _MAX_SIGNS:
        return [text]
    first, *rest = text.split("±")
    return [first + "".join(map(str.__add__, signs, rest)) for signs in product("+-", repeat=len(rest))]


def _in_order(golds: Sequence[str], answers: Sequence[str]) -> bool:
    return len(golds) == len(answers) and all(map(equal, golds, answers))


def _in_any_order(golds: Sequence[Any], answers: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    left = list(answers)
    if len(golds) != len(left):
        return False
    for gold in golds:
        if (index := next((at for at, answer in enumerate(left) if same(gold, answer)), None)) is None:
            return False
        del left[index]
    return True


def _equal_items(gold: str, answer: str) -> bool:
    """Compares two values of which neither is a set."""
    if any(len(_split(each, _INEQUALITY)) > 1 for each in (gold, answer)):
        return _in_any_order(_inequalities(gold), _inequalities(answer), _same_inequality)
    if any(len(_split(each, "[=≈]")) > 1 for each in (gold, answer)):
        return _equal_equations(_sides(gold), _sides(answer))
    if items := _bracketed(gold, "()", "⟨⟩"):
        return _in_order(items, _bracketed(answer, "()", "⟨⟩"))
    if items := _bracketed(gold, "[]", "[)", "(]"):
        return _in_order(items, _bracketed(answer, gold[0] + gold[-1]))
    if ":" in gold + answer:
        return _equal_ratios(_split(gold, ":"), _split(answer, ":"))
    return same_expression(gold, answer)


def _sides(text: str) -> list[str]:
    """Splits a chain of equalities. After an exact value, what follows ≈ is only its rounding."""
    exact, *rounded = _split(text, "≈")
    sides = _split(exact, "=")
    return sides if not rounded or is_constant(sides[-1]) else [*filter(None, sides), rounded[0]]


def _equal_equations(gold: list[str], answer: list[str]) -> bool:
    """Compares the values, if either is only a value or both have one name. Otherwise compares whole equations."""
    if len(gold) == 1 or (len(answer) == 1 and _NAME.fullmatch(gold[0])) or notation(gold[0]) == notation(answer[0]):
        values = [*filter(is_constant, answer[:-1]), answer[-1]]
        if len(gold) == 1 and len(values) < len(answer) and _is_unsolved(answer[0]):
            return False
        return all(equal(gold[-1], value) for value in values)
    if len(gold) != 2 or len(answer) != 2:
        return False
    if re.fullmatch(r"\\?[a-zA-Z]+", gold[0]) and is_constant(gold[1]):
        return _in_order(gold, answer[::-1])  # an equation that is still to be solved is no answer
    return _factor(_difference(*gold), _difference(*answer), whole=False) is not None


def _is_unsolved(left: str) -> bool:
    """Whether an equation's left side computes with numbers, as `2x` does, and is no name such as `a + b` or `f(2)`."""
    bare = re.sub(r"_(?:\w|\{[^{}]*\})|(?<=[a-zA-Z}])(?:\^\{-1\})?\([^()]*\)|\\text\w*\{[^{}]*\}", "", left)
    return re.search(r"\d", bare) is not None and not is_constant(left)


def _difference(left: str, right: str) -> Any:
    first, second = parse(left), parse(right)
    return None if first is None or second is None or first.is_Matrix or second.is_Matrix else first - second


def _factor(first: Any, second: Any, whole: bool = True) -> Any:
    """Returns the non-zero number that turns one expression into the other, or None. It may be of the numerators."""
    if first is None or second is None:
        return None
    if not whole:
        first, second = (sympy.together(each).as_numer_denom()[0] for each in (first, second))
    factor = sympy.simplify(first / second)
    return factor if first.free_symbols and factor.is_number and factor.is_finite and factor != 0 else None


def _equal_ratios(gold: list[str], answer: list[str]) -> bool:
    if len(gold) + len(answer) == 3:  # 1:2 is also a half
        return same_expression(*(f"({each[0]})/({each[1]})" if len(each) == 2 else each[0] for each in (gold, answer)))
    if len(gold) != len(answer) or len(gold) == 1:
        return False
    if re.fullmatch(r"(?:[01]?\d|2[0-4]):[0-5][05]", ":".join(gold)):
        return _in_order(gold, answer)  # it may be a time of day
    firsts, seconds = ([parse(term.strip("()")) for term in each] for each in (gold, answer))
    if None in firsts + seconds or not any(term != 0 for term in seconds):
        return False
    pairs = list(zip(firsts, seconds, strict=True))
    return all(same_value(a * d, b * c) for (a, b), (c, d) in product(pairs, pairs))


def _inequalities(text: str) -> list[tuple[str, str, str]]:
    """Lists the links of a chain such as `1 < x ≤ 2`, with each turned so that its smaller side comes first."""
    sides, signs = _split(text, _INEQUALITY), re.findall(_INEQUALITY, text)
    if len(sides) != len(signs) + 1 or not signs:
        return [(text, "", "")]
    links = zip(pairwise(sides), signs, strict=True)
    return [(b, sign.translate(_FLIPPED), a) if sign in ">≥" else (a, sign, b) for (a, b), sign in links]


def _same_inequality(gold: tuple[str, str, str], answer: tuple[str, str, str]) -> bool:
    if not gold[1] or gold[1] != answer[1]:
        return False
    if _in_order(gold[::2], answer[::2]):
        return True
    factor = _factor(_difference(*gold[::2]), _difference(*answer[::2]))
    return factor is not None and (gold[1] == "≠" or bool(factor.is_positive))


def _real_set(text: str) -> tuple[Any, str]:
    """Reads intervals, or solved inequalities in one variable, as a sympy set with that variable's name, or None."""
    names: set[str] = set()

    def read_set(part: str) -> Any:
        for separator, combine in ((" or |\u222a", _union), (" and ", sympy.Intersection), ("[,;]", _either_or_both)):
            if len(parts := _split(part, separator)) > 1:
                return combine(*map(read_set, parts))
        if len(parts := _split(part, r"\\setminus")) == 2:
            return read_set(parts[0]) - read_set(parts[1])
        if len(parts := _split(part, "=")) == 2 and _NAME.fullmatch(parts[0]):
            names.add(notation(parts[0]))
            return sympy.FiniteSet(_real(parts[1])) if is_constant(parts[1]) else read_set(parts[1])
        if len(ends := _bracketed(part, "()", "[]", "[)", "(]")) == 2:
            return sympy.Interval(_real(ends[0]), _real(ends[1]), part[0] == "(", part[-1] == ")")
        if part.startswith("\\{"):
            return sympy.FiniteSet(*map(_real, _members(part)))
        return sympy.Intersection(*(read_link(*link) for link in _inequalities(part)))

    def read_link(small: str, sign: str, large: str) -> Any:
        name, bound = (small, large) if _is_variable(small) else (large, small)
        if not _is_variable(name):
            raise ValueError("not solved for a variable")
        names.add(notation(name))
        if sign == "≠":
            return sympy.Interval(-sympy.oo, sympy.oo) - sympy.FiniteSet(_real(bound))
        if name == small:
            return sympy.Interval(-sympy.oo, _real(bound), right_open=sign == "<")
        return sympy.Interval(_real(bound), sympy.oo, left_open=sign == "<")

    try:
        found = read_set(text)
    except ValueError:
        return None, ""
    return (found, "".join(names)) if len(names) < 2 and not found.is_empty else (None, "")


def _union(*sets: Any) -> Any:
    if any(first.intersect(second).measure for first, second in combinations(sets, 2)):
        raise ValueError("parts that overlap are a hedge between two answers")
    return sympy.Union(*sets)


def _either_or_both(*sets: Any) -> Any:
    """Reads a comma between conditions as "and", unless nothing would meet them all."""
    both = sympy.Intersection(*sets)
    return _union(*sets) if both.is_empty else both


def _is_variable(text: str) -> bool:
    return isinstance(parse(text), sympy.Symbol)


def _real(text: str) -> Any:
    value = parse(read(text).value)
    if value is None or value.is_Matrix or not (value.is_number and value.is_extended_real):
        raise ValueError("not a real number")
    return value


def _same_sets(first: Any, second: Any) -> bool:
    if isinstance(first, sympy.Interval) and isinstance(second, sympy.Interval):
        return first.args[2:] == second.args[2:] and all(map(same_value, first.args[:2], second.args[:2]))
    if type(first) is not type(second):
        return False
    return _in_any_order(first.args, second.args, same_value if isinstance(first, sympy.FiniteSet) else _same_sets)
