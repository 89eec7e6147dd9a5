"""Compares the kinds of answer that need no sympy: letters, plain numbers, words, dates and times."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ..answers import respell
from .reading import DATE, MONTH, NUMBER, TEXT, TIME, Reading, with_letter_unit, words
from .units import units_agree

_BASE = re.compile(r"([0-9][0-9A-Z]*)_\{?(\d+)\}?")
_WORD = re.compile(r"(?=.*[aeiouyAEIOUY])(?:[A-Z]?[a-z]+|[A-Z]+)")
_PHRASE = re.compile(r"(?=.*[a-z]{3})[A-Za-z']+(?:[ -][A-Za-z']{2,}| [aA])+")
# Ways to write one notation, each with the way that is compared.
_NOTATIONS: list[tuple[str, Any]] = [
    (r"\\(?:left|right|[bB]igg?[lr]?)\b\.?", ""),
    (r"\\(?:text\w*|mathrm|operatorname|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"\\[dt](?=frac|binom)", r"\\"),
    (r"\\([lgn]e)q(?:slant)?\b", r"\\\1"),
    (r"\^\s*(?:\{\s*\\prime\s*\}|\\prime\b)", "'"),
    (r"\\(?:top|intercal)\b", "T"),
    (r"\\ast\b", "*"),
    (r"\\pmod\s*\{?(\w+)\}?|\(\s*\\?b?mod\s*(\w+)\s*\)|\\b?mod\s*(\w+)", r"mod \1\2\3"),
    ("[\u2102\u2115\u211a\u211d\u2124]", lambda letter: rf"\mathbb {unicodedata.normalize('NFKC', letter[0])}"),
    (r"\\(?=(?:max|min|gcd|det|dim|ker|deg)\b)", ""),
    (r"(?<!\\)\{\s*(\w|\*|\\[a-zA-Z]+)\s*\}(?!\d)", r" \1 "),
    (r"(?<=\d)\s+(?=\d)", "~"),
    (r"\s+", ""),
]


def compare_plain(gold: Reading, answer: Reading) -> bool | None:
    """Says whether the answer equals the gold, or returns None if it takes sympy to tell."""
    if gold.letter and answer.letter and (gold.letter != answer.letter or not (gold.value and answer.value)):
        return gold.letter == answer.letter
    if not gold.value or not answer.value:
        return False
    if NUMBER.fullmatch(gold.value):
        answer = with_letter_unit(answer)
    elif answer.unit and NUMBER.fullmatch(answer.value):
        gold = with_letter_unit(gold)
    if not units_agree(gold.unit, answer.unit):
        return False
    if NUMBER.fullmatch(gold.value) and NUMBER.fullmatch(answer.value):
        return _number(gold.value) == _number(answer.value)
    if notation(gold.value) == notation(answer.value):
        return True
    return _compare_words(gold.value, answer.value)


def _number(text: str) -> Fraction:
    return Fraction(Decimal(text.replace(",", "")))


def notation(latex: str) -> str:
    """Spells a formula without the spaces, sizes and braces that do not change what it says."""
    return respell(latex, _NOTATIONS)


def _compare_words(gold: str, answer: str) -> bool | None:
    """Compares words, dates, clock times and numbers with a base, or returns None for anything else.

    sympy would read a word as a product, a date as a subtraction and a time as a ratio, and would drop a base.
    """
    expected, given = (re.sub(r"(?<=[a-z]{2})[.!]$", "", words(each)).strip('"“”') for each in (gold, answer))
    given = re.sub(r"\A(?i:an?|the) (?=[A-Za-z]{4})", "", given) if " " not in expected else given
    if (first := _BASE.fullmatch(expected)) and (second := _BASE.fullmatch(given)):
        return first.groups() == second.groups()
    if DATE.fullmatch(expected) or DATE.fullmatch(given):
        return _date_parts(expected) == _date_parts(given)
    if {expected.lower(), given.lower()} & {"yes", "no"}:
        return expected.lower() == given.lower()
    if _PHRASE.fullmatch(expected):  # it may also be a list, or a difference of products
        return expected.lower() == given.lower() or (None if re.search(" and | or |-", expected) else False)
    if TIME.fullmatch(expected):
        expected, given = (re.sub(r"[ .]", "", each).lower() for each in (expected, given))
        return given in (expected, expected[:-2])
    if not re.fullmatch(r"[A-Za-z]{3,}", expected):
        return None
    is_word = _WORD.fullmatch(expected) is not None  # unlike the product MgRT
    if TEXT.search(gold) or (is_word and len(expected) > 3):
        return expected.lower() == given.lower()
    if is_word and given in (expected, expected.capitalize(), expected[0].lower() + expected[1:]):
        return True  # three letters may also be a product, in any order
    return None


def _date_parts(text: str) -> tuple[list[str], list[str]]:
    """Returns the numbers of a date in their order, and the start of its month's name."""
    return re.findall(r"0*(\d+)", text), [name[:3] for name in re.findall(MONTH, text.lower())]
