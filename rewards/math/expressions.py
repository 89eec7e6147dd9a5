"""Extracts the expression from a maths answer, and reads plain numbers without sympy."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ..answers import Answer, final_answer

MAX_LENGTH = 2000

_NUMBER = re.compile(r"[-+]?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\\ |[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_MARKED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\{,\}|,\\! ?|\\,|[\u00a0\u2009\u202f])\d{3}(?!\d))+")
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{[^{}]*\}\s*){2}|^[\d,]+/[\d,]+$")
_UNICODE = re.compile(r"[^\x00-\x7f]")
_ASIDE = re.compile(r"(?<=[\d*$]) \([a-z][a-z -]{2,40}\)\Z")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-J])\)(?=[ \d]|$)|([A-J])[).:](?= )|([A-J])$)[ :]*(.*)", re.DOTALL
)
# After a letter, what makes it no single choice: another letter, arithmetic on it, or a doubt.
_NO_CHOICE = re.compile(r"(?<![\w\\{])[A-J](?:[).:,]|\W*$)|^[-+*/] |^,|\b(?:or|wrong|incorrect|maybe|perhaps)\b")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"\d{{4}}([-/])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|(?:{_MONTH}\.? {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?",
    re.IGNORECASE,
)
_PLAIN_WORDS = re.compile(r"(?=.*[aeiouyAEIOUY])(?:(?:[A-Z]?[a-z]+|[A-Z]+)(?: |$))+")
_SMALL_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CURRENCY = re.compile(r"\\?[$€£¥₹]")
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])|^\*+|\*+$|\*\*(?=\s|$)|(?<=\s)\*\*(?=\S)|`")
_MATHS_SPAN = re.compile(r"\$\$?([^$]+)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\w\\{])(?!(?:sqrt|sin|cos|tan|log|exp|abs|and|pi)\b)[A-Za-z]{3,}(?![\w}])")
_AMOUNT_IN_WORDS = re.compile(
    r"(?:[A-Za-z'\u2019,:]+\s+)*+(?:=\s*)?(-?\\?[$€£]?-?\d+(?:[,./]\d+)*(?:\\?%)?)(?:,?\s+[A-Za-z][A-Za-z'\u2019/-]*)*"
)
# Words that change or withdraw the number beside them, and so are no unit.
_QUALIFIER = re.compile(
    r"\b(?:not|no|never|or|nor|wrong|incorrect|maybe|perhaps|than|least|most|plus|minus|negative|twice|half|halves"
    r"|thirds?|fourths?|fifths?|tenths?|squared|cubed|factorial|hundreds?|thousands?|[mb]illions?|trillions?|pi)\b"
    r"|n't\b",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"(?<=[\d})a-z])(?:\s|\\[ ,;!]|~)*+"
    r"(?:(?:\\(?:text\w*|mbox|mathrm)\s*\{(?![ei]\})[A-Za-z .'/\u00b0-]*\}(?:\^\{?[23]\}?|[\u00b2\u00b3])?[ /]*)++"
    r"|(?<![a-z])(?:[ckm]m|kg|(?<= )mg|m[lL]|ft|mph|lbs?|oz|hrs?|km/h|m/s|(?<=\d )in)(?:\^\{?[23]\}?|[\u00b2\u00b3])?"
    r"|(?<=[\d}] )(?!(?:sin|cos|tan|log)\b)[a-z]{4,}(?: [a-z]+)*)\Z"
)
_LETTER_UNIT = re.compile(r"(?<=\d)(?: [mgshL]|mg|(?:\u00b0|\^\{?\\circ\}?) ?[CF])(?:\^\{?[23]\}?|[\u00b2\u00b3])?\Z")
_BASE = re.compile(r"(\w+?)_\{?(\d+)\}?")
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"({_NUMBER.pattern})\s*({'|'.join(_SCALES)})(?:\s+[a-z]+)?", re.IGNORECASE)


def gold_expression(gold: Any) -> str:
    """Extracts the gold's expression from a number, bare LaTeX or a whole worked solution."""
    if isinstance(gold, float):
        return format(Decimal(str(gold)), "f").replace("Infinity", r"\infty")
    if isinstance(gold, list | tuple):
        return ", ".join(map(gold_expression, gold))
    text = str(gold).strip()
    if text.lower() in ("n/a", "#n/a", "nan", "null"):  # how tables say that it is missing
        return ""
    if "####" in text:
        text = text.rpartition("####")[2]
    return expression(final_answer(text) or Answer(text, 0, boxed=True))


def expression(answer: Answer) -> str:
    """Extracts the LaTeX to compare, without the words, delimiters and currency around it. Returns "" if none."""
    if len(answer.text) > MAX_LENGTH:
        return ""
    text = re.sub("[₀-₉]+", lambda low: f"_{{{unicodedata.normalize('NFKC', low[0])}}}", answer.text)
    text = _without_separators(_UNICODE.sub(_plain_character, text)).strip().removesuffix(".")
    if (aside := _ASIDE.search(text)) and not _QUALIFIER.search(aside[0]):
        text = text[: aside.start()]
    spans = [next(filter(None, groups)) for groups in _MATHS_SPAN.findall(text)]
    around = _MATHS_SPAN.sub(" ", text)
    if len(spans) == 1 and not re.search(r"[\d\\+=^-]", around) and not _QUALIFIER.search(around):
        text = spans[0]
    text = _CURRENCY.sub("", _DELIMITERS.sub("", text)).strip().removesuffix(".").strip()
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text):
        return text.replace(" ", "")
    words = _words(text)
    if _NUMBER.fullmatch(words):
        return words
    if _DATE.fullmatch(words):
        return words
    if words.lower() in _SMALL_NUMBERS:
        return str(_SMALL_NUMBERS.index(words.lower()))
    if scaled := _SCALED.fullmatch(words):
        return format(Decimal(scaled[1].replace(",", "")) * _SCALES[scaled[2].lower()], "f")
    if (amount := _AMOUNT_IN_WORDS.fullmatch(words)) and _WORD.search(words):
        if _QUALIFIER.search(re.sub(r"(?<=[a-z]) (?:squared|cubed)", "", words)):
            return rf"\text{{{words}}}"
        return amount[1] + ("%" if re.search(r"\d\s+per ?cent\b", words) else "")
    unit = _UNIT.search(text)
    if unit and re.search(r"\d|\\pi", text[: unit.start()]) and not _QUALIFIER.search(unit[0]) and not _is_time(words):
        return text[: unit.start()]
    return text


def _plain_character(match: re.Match[str]) -> str:
    """Spells another script's digit, a dash, a wide character or a fraction such as a half as LaTeX does."""
    character, form = match[0], unicodedata.decomposition(match[0])
    if character.isdecimal():
        return str(int(character))
    if character == "\u2212" or unicodedata.category(character) == "Pd":
        return "-"
    plain = unicodedata.normalize("NFKC", character)
    if form.startswith("<fraction>"):
        return r"\frac{{{}}}{{{}}}".format(*plain.split("\u2044"))
    return plain if form.startswith("<wide>") else {"\u2044": "/", "\u00f7": "/"}.get(character, character)


def _without_separators(text: str) -> str:
    """Drops thousands separators wherever a comma cannot part the items of a list."""
    text = _MARKED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = _FRACTION.sub(lambda fraction: re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", fraction[0]), text)
    return _THOUSANDS.sub(",", text)


def choice_and_value(text: str) -> tuple[str, str]:
    """Splits an answer such as `(C) 14` into its letter and its value. Either may be empty."""
    head = re.sub(r"\A\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r"\1 ", text)
    head = re.sub(r"\A\s*\([a-j]\)\s*\Z", lambda letter: letter[0].upper(), head)
    match = _CHOICE.fullmatch(re.sub(r"(?<!\\)\\[ ,;!]|~|\\q?quad\b", " ", head).strip())
    if not match or _NO_CHOICE.search(match[4]):
        return "", text
    return match[1] or match[2] or match[3], expression(Answer(match[4], 0))


def _words(text: str) -> str:
    return " ".join(re.sub(r"\\[ ,;!]|~", " ", _TEXT.sub(r" \1 ", text)).split())


def _date_parts(text: str) -> tuple[list[str], list[str]]:
    """Returns the numbers of a date in their order, and the start of its month's name."""
    return re.findall(r"0*(\d+)", text), [name[:3] for name in re.findall(_MONTH, text.lower())]


def _is_time(words: str) -> bool:
    return re.fullmatch(r"\d\d?:\d\d ?[ap]\.?m\.?", words, re.IGNORECASE) is not None


def without_letter_unit(text: str) -> str:
    """Drops a unit such as the `m` of `5 m`. It could be a variable, so this suits only a gold that is a number."""
    return _LETTER_UNIT.sub("", text)


def compare_as_text(gold: str, answer: str) -> bool | None:
    """Compares words, dates, clock times and numbers with a base, or returns None for anything else.

    sympy would read a word as a product, a date as a subtraction and a time as a ratio, and would drop a base.
    """
    expected, given = (re.sub(r"(?<=[a-z]{2})[.!]$", "", _words(each)) for each in (gold, answer))
    if (first := _BASE.fullmatch(expected)) and (second := _BASE.fullmatch(given)):
        return first.groups() == second.groups()
    if _DATE.fullmatch(expected) or _DATE.fullmatch(given):
        return _date_parts(expected) == _date_parts(given)
    if {expected.lower(), given.lower()} & {"yes", "no"}:
        return expected.lower() == given.lower()
    if _is_time(expected):
        expected, given = (re.sub(r"[ .]", "", each).lower() for each in (expected, given))
        return given in (expected, expected[:-2])
    if not re.fullmatch(r"[A-Za-z]{3,}(?: [A-Za-z]+)*", expected):
        return None
    is_word = _PLAIN_WORDS.fullmatch(expected) is not None  # unlike the product MgRT
    if _TEXT.search(gold) or (is_word and len(expected) > 3):
        return expected.lower() == given.lower()
    if is_word and given in (expected, expected.capitalize(), expected[0].lower() + expected[1:]):
        return True  # three letters may also be a product, in any order
    return None


def plain_number(text: str) -> Fraction | None:
    """Parses a decimal number, which may have leading zeros or thousands commas. Returns None for other text."""
    return Fraction(Decimal(text.replace(",", ""))) if _NUMBER.fullmatch(text) else None
