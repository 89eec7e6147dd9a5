"""Reads an answer or a gold as a value, a unit and a choice's letter, without the words and marks around them."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from ..answers import without_decoration
from .units import SYMBOLS, canonical_unit

MAX_LENGTH = 2000

NUMBER = re.compile(r"[-+]?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)")
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
DATE = re.compile(
    rf"\d{{4}}([-/])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|(?:{MONTH}\.? {_DAY}|{_DAY} (?:of )?{MONTH})(?:,? \d{{4}})?",
    re.IGNORECASE,
)
TIME = re.compile(r"\d\d?:\d\d ?[ap]\.?m\.?", re.IGNORECASE)
TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")

_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\\ |[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_MARKED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\{,\}|,\\! ?|\\,|[\u00a0\u2009\u202f])\d{3}(?!\d))+")
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{[^{}]*\}\s*){2}|^[\d,]+/[\d,]+$")
_UNICODE = re.compile(r"[^\x00-\x7f]")
_SPACING = re.compile(r"(?<!\\)\\[ ,;:!]|~|\\q?quad\b|\\(?:displaystyle|[lL]arge|bf)\b")
_LABEL = re.compile(r"\A(\\text\w*\{)?\s*(?:the )?(?:final |correct )?answer(?: is\b|:)[\s:]*", re.IGNORECASE)
_QUOTED = re.compile(r"""\A["'\u201c]([^"']*?)\.?(?:["'\u201d]|\Z)\Z""")
_SUBJECT = re.compile(r"\A(?:The|It|Its|His|Her|Their) (?:[a-z]+ |\$[^$]*\$ )*?(?:is|are|equals) (?=[\d$\\(-])")
_YES_OR_NO = re.compile(r"(yes|no|true|false), (?!.*\b(?:or|wait)\b)[a-z].*", re.IGNORECASE)
_STYLE = re.compile(
    r"\\(?:text)?color\s*\{\w+\}\s*(?:\{(.*)\}|(.*))|\\(?:text\w*|math(?:bf|rm)|boldsymbol|underline)\s*\{(?=.*\d)(.*)\}"
)
_ASIDE = re.compile(
    r"(?:(?<=[\d$}%])|(?<= [a-z]{2})|(?<=[a-z]{3})) \((?!(?:not|mod|sin|cos|tan|log|exp|sqrt)\b)"
    r"(?:or (?=\S+ [a-z]{4}))?((?:\d+ )?[a-z]{2,}(?:[a-z]| )[^()\\]*)\)\Z"
)
_STATED_ASIDE = re.compile(r"(?<=[\d$}]) \(\d+(?:\.\d+%?|%)\)\Z")
_CURRENCY = re.compile(r"\\\$|\\?[€£¥₹]")
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_MATHS_SPAN = re.compile(r"(?<!\\)\$\$?((?:\\\$|[^$])+)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_WORD = re.compile(r"(?<![\w\\{])(?!(?:sqrt|sin|cos|tan|log|exp|abs|and|pi)\b)[A-Za-z]{3,}(?![\w}])")
_AMOUNT_IN_WORDS = re.compile(
    r"((?:(?:[^\W\d]|['\u2019,:.]|(?<=\w)-)+\s+)*+)(?:=\s*)?(-?\d+(?:[,./]\d+)*(?:\\?%)?)"
    r"((?:(?:[,.]?\s+|/)[^\W\d](?:[^\W\d]|['\u2019/.-])*)*)"
)
# Words that change or withdraw the number after them.
_CHANGES_NEXT = re.compile(
    r"\b(?:not|no|never|or|nor|maybe|perhaps)\b|n't\b|\b(?:than|least|most|plus|minus|negative|times|twice|double|half"
    r"|over|under|above|below|except|but|divisible by|(?:arc)?(?:sin|cos|tan)|log|ln|sqrt|root"
    r"|(?:multiples?|factors?|divisors?|half|third|quarter|log|root|square|cube|power|reciprocal|inverse) of)\W*\Z",
    re.IGNORECASE,
)
# Words that change or withdraw the number before them, and so are no unit.
_CHANGES_LAST = re.compile(
    r"\b(?:or|nor|wrong|incorrect|maybe|perhaps|possibly|below zero|at (?:least|most))\b"
    r"|\A\W*(?:is\W?n|i\Z|and\b(?! that| it)"
    r"|(?:plus|minus|times \w+\Z|divided|over|point|to the|halves|quarters of|squared|cubed|factorial|pi|lakh"
    r"|(?:third|(?!mon)\w+th)(?:s\b|\Z| of)|hundred|thousand|[mb]illion|trillion)s?\b)",
    re.IGNORECASE,
)
_POWER = r"(?:\^\{?-?\d\}?|[\u00b2\u00b3])?"
_SYMBOL = "|".join(sorted(SYMBOLS, key=len, reverse=True))
_UNIT_IN_LATEX = (
    r"(?:(?:\\mu ?)?\\(?:text\w*|mbox|mathrm)\s*\{(?! ?[ei]\})(?:[^\d{}]|\^\{?-?\d\}?)*\}"
    rf"|\\rm [a-z]+|(?<=\d )\\Omega|\u03a9){_POWER}"
)
_UNIT = re.compile(
    r"(?<=[\d})a-z\u03c0])\s*+"
    rf"(?:(?:{_UNIT_IN_LATEX}(?:[ /]|\\cdot(?= ?\\(?:text|mathrm)))*)++|\\frac(?:\{{{_UNIT_IN_LATEX}\}}){{2}}|¢"
    rf"|(?:(?<=[\d}}] )(?=[A-Za-z/]{{2}})(?:{_SYMBOL})|(?<![a-z])(?:[ckm]m|kg|m[lL]|ft|mph|lbs?|oz|hrs?|m(?=/s)))"
    rf"{_POWER}(?:/(?:{_SYMBOL}){_POWER})*"
    r"|(?<=[\d}\u03c0] )(?!(?:sin|cos|tan|log)\b)(?:of the )?[a-z]{4,}(?: [a-z]+)*)\Z"
)
_DEGREES = re.compile(r"(?<=[\d}])\s*(?:\u00b0|\^\s*\{?\\circ\}?|\\degree)\s*([CF])?\Z")
_LETTER_UNIT = re.compile(rf"(?<=\d)(?: [mgshLNJWVAK]|mg){_POWER}\Z")

_CHOICE = re.compile(
    r"(?:(?i:option|choice|letter) )?(?:\( ?([A-Ja-j]) ?\)(?=[\d\s.,:]|$)|\[([A-J])\]$"
    r"|([A-J]|[a-j](?=\)))(?:[).:](?= |$)|$| (?=\(\w\w)| ?- ?(?=[A-Za-z]{3})| - (?=\d)|, (?=[A-Za-z]{2})))"
    r"(?:[\s:]|[.-](?!\S))*(.*)",
    re.DOTALL,
)
_CHOICE_AFTER_VALUE = re.compile(r"([^()]*[\w%]) \((?:option |choice )?([A-J])\)")
# What follows a letter is its option's text, unless it goes on to another option or withdraws this one.
_ANOTHER_CHOICE = re.compile(
    r"^\W*(?:[,/&+]|and\b|as well as\b)\W*(?:option )?[A-J]\b(?! [a-z])"
    r"|^is (?:wrong|incorrect|not (?:correct|right|it))\b"
    r"|^(?!(?i:both|all|neither|none|either|only)\b)(?:.*[\s(])?"
    r"(?:(?<!\()\([A-J]\)|(?<![(\w])[A-J]\)(?= )|(?<=, )[A-J][:.] "
    r"|(?:or|maybe|perhaps|possibly|though|wait),? (?:option )?[A-HJ]\b(?![-+/']))",
    re.DOTALL,
)

_ONES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_TEENS = ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SMALL = dict(zip(_ONES + _TEENS + _TENS, [*range(20), *range(20, 100, 10)], strict=True))
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_ONES[1:10])}))?|{'|'.join(_TEENS + _ONES)})\b"
_SCALE = f"(?:{'|'.join(_SCALES)})"
_IN_WORDS = re.compile(rf"(?:minus |negative )?{_BELOW_100}(?: {_SCALE}(?:,? (?:and )?{_BELOW_100})?)*")
_SCALED = re.compile(rf"({NUMBER.pattern})\s*({_SCALE})((?:\s+[a-z]+)?)", re.IGNORECASE)


class Reading(NamedTuple):
    value: str
    """LaTeX or words. It is empty if there is no value."""
    unit: str = ""
    letter: str = ""
    """The letter of a multiple-choice answer such as `(C) 14`."""


@lru_cache(maxsize=16_384)
def read(text: str, stated: bool = False) -> Reading:
    """Reads an answer's text. `stated` says that it is part of a sentence, where `!` is no factorial."""
    if len(text) > MAX_LENGTH:
        return Reading("")
    if NUMBER.fullmatch(text):
        return Reading(text.removesuffix("."))
    text = re.sub("[₀-₉]+", lambda low: f"_{{{unicodedata.normalize('NFKC', low[0])}}}", text)
    text = _without_separators(_UNICODE.sub(_plain_character, text))
    text = without_decoration(re.sub(r"\A(?:\W*?\*\*)?([A-J])\*\*(?!\w)", r"(\1)", text))
    text = _LABEL.sub(r"\1", " ".join(_SPACING.sub(" ", text).split())).removesuffix(".")
    text = _QUOTED.sub(r"\1", text).removesuffix(",")
    text = re.sub(r"\A(?i:negative|minus) (?=\d)", "-", text)
    if stated and not re.search(r"[\\^/*+=]|\b[a-z]\W*\Z|[a-z]\)!|!!", text):
        text = text.rstrip("! ")
    if verdict := _YES_OR_NO.fullmatch(words(text)):
        return Reading(verdict[1])
    if (styled := _STYLE.fullmatch(text)) and not re.match(r"[^{]*\}", inside := "".join(styled.groups(""))):
        return read(inside.strip(), stated)
    if choice := _choice(text, stated):
        return choice
    text = _STATED_ASIDE.sub("", text) if stated else text
    if (aside := _ASIDE.search(text)) and not _changes_value("", aside[1]) and not re.search(r"\\\w+ \(", text):
        text = text[: aside.start()]
    if (subject := _SUBJECT.match(text)) and not _CHANGES_NEXT.search(subject[0]):
        text = text[subject.end() :]
    spans = [next(filter(None, groups)) for groups in _MATHS_SPAN.findall(text)]
    before, after = (parts := _MATHS_SPAN.split(text))[0], parts[-1]
    if len(spans) == 1 and not re.search(r"[\d\\+=^-]", before + after) and not _changes_value(before, after):
        inner = read(spans[0].strip())
        return inner._replace(unit=inner.unit or canonical_unit(after))
    currency = canonical_unit("".join(_CURRENCY.findall(text)) or "$" * (text.count("$") == 1))
    value, unit = _value_and_unit(_DELIMITERS.sub("", _CURRENCY.sub("", text)).strip().removesuffix(".").strip())
    return Reading(value.strip(), currency or canonical_unit(unit))


def _changes_value(before: str, after: str) -> bool:
    return bool(_CHANGES_NEXT.search(before) or _CHANGES_LAST.search(words(after)))


def _choice(text: str, stated: bool) -> Reading | None:
    head = words(_DELIMITERS.sub("", text))
    if not (match := _CHOICE.fullmatch(head)) and (after := _CHOICE_AFTER_VALUE.fullmatch(head)):
        is_value = not re.search(r"\b(?:or|not|and)\b|\A\S?\Z|\\[a-z]+\Z", after[1]) or after[1].isdigit()
        return read(after[1])._replace(letter=after[2]) if is_value else None
    if not match or _ANOTHER_CHOICE.search(rest := match[4].strip()):
        return None
    if not stated and re.match(r"[A-J] - \d|\([A-Ja-j]\) [-+*/] ", head):
        return None  # in a box, this is arithmetic on a symbol
    option = read(rest[1:-1] if re.fullmatch(r"\([^(),]*\)", rest) else rest)
    return Reading(option.value, option.unit, (match[1] or match[2] or match[3]).upper())


def _value_and_unit(text: str) -> tuple[str, str]:
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text):
        return text.replace(" ", ""), ""
    plain = words(text)
    if NUMBER.fullmatch(plain) or DATE.fullmatch(plain) or TIME.fullmatch(plain):
        return plain, ""
    if (spelt := _IN_WORDS.match(plain.lower())) and _is_unit_word(rest := plain[spelt.end() :]):
        return str(_number_in_words(spelt[0])), rest
    if scaled := _SCALED.fullmatch(plain):
        return format(Decimal(scaled[1].replace(",", "")) * _SCALES[scaled[2].lower()], "f"), scaled[3]
    if (amount := _AMOUNT_IN_WORDS.fullmatch(plain)) and (_WORD.search(plain) or " sq" in plain):
        if _changes_value(amount[1], amount[3]):
            return rf"\text{{{plain}}}", ""
        return amount[2] + ("%" if re.match(r" per ?cent\b", amount[3]) else ""), amount[3]
    if ordinal := re.fullmatch(r"(\d+)(?:\^\{? ?)?(?:st|nd|rd|th) ?\}?", plain):
        return ordinal[1], ""
    unit = _UNIT.search(text)
    if unit and re.search(r"\d|\\pi", text[: unit.start()]) and not _changes_value("", unit[0]):
        text, name = text[: unit.start()], unit[0]
    else:
        name = ""
    if (degrees := _DEGREES.search(text)) and not re.search("sin|cos|tan|sec|csc|cot", text):
        return text[: degrees.start()], f"° {degrees[1] or ''} {name}"
    return text, name


def _is_unit_word(rest: str) -> bool:
    """Whether what follows a number in words is nothing, or one word that leaves its value alone, unlike "third"."""
    is_number = rest.strip() in (*_SMALL, "half", "quarter", "quarters", "dozen") or _changes_value("", rest)
    return re.fullmatch(r"(?: [a-z]+)?", rest) is not None and not is_number


def _number_in_words(text: str) -> int:
    total, group = 0, 0
    for word in re.findall("[a-z]+", text):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _SMALL.get(word, 0)
    return (total + group) * (-1 if text.startswith(("minus", "negative")) else 1)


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


def words(text: str) -> str:
    """Returns the text with its `\\text{}` commands opened."""
    return " ".join(TEXT.sub(r" \1 ", text).split())


def with_letter_unit(reading: Reading) -> Reading:
    """Reads the `m` of `5 m` as a unit. It could be a variable, so this suits only a comparison with a number."""
    unit = _LETTER_UNIT.search(reading.value)
    return reading._replace(value=reading.value[: unit.start()], unit=canonical_unit(unit[0])) if unit else reading
