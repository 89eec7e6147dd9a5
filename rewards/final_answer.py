"""Decides which of a completion's marked answers it commits to. Every grader that reads an answer uses this rule.

The last one counts, so that a model may correct itself. Answers that stand side by side, or are offered as
alternatives, all count.
"""

import re
from collections.abc import Callable

from .answers import OR, Answer, marked_answers, without_decoration, without_special_tokens

_MATHS = re.compile(r"[\d$√π∞½]|\\[a-zA-Z(\[]|^\W*[A-Za-z]\W*$|[A-Za-z)] ?[+*/^=] ?[A-Za-z(]|\b\w ?- ?\w\b")
_CHOICE = re.compile(r"\W*(?:(?i:option|choice|letter) \W*[A-J]\b|[A-J](?:[).:*]| [-\u2013\u2014(]))")
_WORD_FOR_A_VALUE = re.compile(
    r"(?:yes|no|none|true|false|undefined|impossible|infinit\w+|pi|dne)(?:$|,| solutions?)|(?:negative |minus )?"
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)\b(?! of| that)"
)
# What goes on in lower case describes the answer, as "an even number" and "correct for all 3 cases" do.
_DESCRIPTION = re.compile(
    r"(?!(?:about|approximately|around|roughly|equal|either|maybe|perhaps|probably|sqrt|sin|cos|tan|log|ln|exp|pi)\b)"
    r"(?:an? (?=\w\w|\d-)|[a-z]{2,}[:,]? (?![-+*/=]))|\S+ is too\b"
)
_APPROVAL = re.compile(r"(?:correct|right|valid|verified|confirmed|unique|above|below|boxed|clear|obvious|final)\b")
_WRONG = r"(?:wrong|incorrect|not (?:correct|right|valid))\b"

_OFFERS_ALTERNATIVE = re.compile(
    rf"(?:(?:^|[.!?\n])\W*(?:{OR}|another)\b[^.!?\n]*|\b{OR}(?: (?:it is|it's|else|even|be))?)\W*\Z", re.IGNORECASE
)
_CORRECTS = re.compile(
    r"\b(?:wait|no|oops|wrong|incorrect|mistake|error|forgot|misread|sorry)\b|</think>", re.IGNORECASE
)
_DERIVES = re.compile(
    r"\b(?:so|thus|then|hence|therefore|giv\w+|actually|correct\w*|final\w*|total)\b|[=+<>^]|\\[a-zA-Z]"
)
_LIST_MARKUP = re.compile(r"</?answer>|\\(?:text\w*|q?quad)|\b\w{1,3} ?=|\band\b")
_MAX_LIST_WORDS = 2  # between two items of a list, as in "apples, Option 2:"
_REJECTS = re.compile(r"\bno[.,!][\s*]*\Z", re.IGNORECASE)


def states_a_value(statement: str, earlier: str) -> bool:
    """Whether a later "the answer is" states a value. A description or a retelling of the earlier answer does not."""
    plain = without_decoration(statement).strip(" !\"'")
    if _WORD_FOR_A_VALUE.match(plain.lower()) or _CHOICE.match(statement):
        return True
    is_prose = len(re.findall(r"[a-z]{2,}", plain)) > 2 and not re.search(r"\b(?:or|not|plus|minus)\b|[=+*/^]", plain)
    if _DESCRIPTION.match(plain) or _APPROVAL.match(plain) or (is_prose and _mentions(plain, earlier)):
        return False
    if _MATHS.search(statement):
        return "\\boxed" not in statement  # a box there is empty, or it would be an answer itself
    are_words = re.fullmatch(r"[A-Za-z]+(?: [A-Z][a-z]+)*", plain) and re.fullmatch(r"[A-Za-z *\\{}]+", earlier)
    return bool(are_words)


def _mentions(text: str, value: str) -> bool:
    return re.search(rf"(?<![\w.,-]){re.escape(value)}(?![.,]?\w)", text) is not None


def _stands_beside(earlier: Answer, later: Answer, gap: str) -> bool:
    """Whether `later` adds to the earlier answer, as in a list or a hedge, and does not replace it."""
    if _CORRECTS.search(gap):
        return False
    if _OFFERS_ALTERNATIVE.search(gap[-200:]):
        return True
    gap = _LIST_MARKUP.sub("", without_decoration(gap[:200]).lower())
    is_short = len(re.findall("[a-z]{2,}", gap)) <= _MAX_LIST_WORDS and gap.isascii() and not _DERIVES.search(gap)
    return is_short and earlier.marker.endswith(later.marker)


def _is_withdrawn(answer: Answer, after: str) -> bool:
    """Whether the text after the last answer says that it is wrong."""
    if " is" not in after:
        return False
    denial = rf"(?: not|n't) [$*]*{re.escape(answer.text)}(?![.,]?\w)"
    that_one = rf"\A[$*\\)\] ]{{0,9}}(?:, which )?is {_WRONG}"
    any_label = rf"(?<!if )(?<!whether )\b(?:the|this|that|my) answer is(?: {_WRONG}|{denial})"
    return re.search(f"{that_one}|{any_label}", after, re.IGNORECASE) is not None


def _unmarked_alternative(answer: Answer, text: str) -> str | None:
    """Finds the 8 of "\\boxed{9}, or maybe 8". A value in another form or unit is taken to restate the answer."""
    before, after = text[max(0, answer.start - 200) : answer.start], text[answer.end : answer.end + 400]
    if not re.search(rf"\b(?:{OR}|another)\b", before[-9:] + after, re.IGNORECASE):
        return None
    value = rf"(?P<value>{_same_form(without_decoration(answer.text)[:200])})"
    if found := re.search(rf"(?<![\w./^{{-]){value}[$*]* or [$*]*\Z", before):
        return found["value"]
    unit_or_reason = r"(?:[^\w\n.]{0,9}[a-z]+\b){0,2}?(?:, \d+)*[^\w\n.]{0,9}| (?:because|as) [a-z ]+, "
    lead = rf"(?P<lead>{unit_or_reason}|\W{{0,12}}(?i:however, |or )?(?i:it |the answer )?)"
    offer = rf"\b(?i:(?:(?:{OR}|another \w+ (?:answer )?is)\b[ ,}}]*)+(?:(?:it is|it's|even|about|option) )?)"
    offer += r"(?:\\q?quad|[\s$*\\])*(?:\w ?= ?)?"
    ends_there = r"(?![.,]?\w| ?[-+/=^%]|\\[%a-z]| ?\* ?\d)[$*]*(?: (?P<word>[a-z]+))?"
    found = re.match(lead + offer + value + ends_there, after)
    has_same_unit = found and found["word"] in (None, "if", "when", "depending", *found["lead"].split())
    return found["value"] if found and has_same_unit else None


def _same_form(text: str) -> str:
    """Returns a pattern for the texts that differ from this one only in their numbers, letters and operators."""
    kinds = {r"\d+": r"\d+", r"\(?\b[A-J]\b\)?": r"\(?[A-J]\)?", r"[-+*/]": "[-+*/]", r"\s+": r"\s*"}
    parts = re.findall("|".join([*kinds, "."]), text.removeprefix("-"))
    form = (next((to for kind, to in kinds.items() if re.fullmatch(kind, at)), re.escape(at)) for at in parts)
    return "-?" + "".join(form)


def final_answers(text: str, is_value: Callable[[str, str], bool] = states_a_value) -> list[Answer]:
    """Finds what a completion commits to in the end: one answer, several, or none.

    `is_value` tells a statement that gives a value of the task from a remark, as `states_a_value` does.
    """
    text = without_special_tokens(text)
    marks = marked_answers(text)
    answers = marks[:1]
    for mark in marks[1:]:
        last = answers[-1]
        gap = text[last.end : mark.start]
        if not mark.is_stated or is_value(mark.text, last.text):
            adds = _stands_beside(last, mark, gap) and (not last.is_stated or is_value(last.text, mark.text))
            answers = [*answers, mark] if adds else [mark]
        elif _REJECTS.search(gap[-20:]) and not _APPROVAL.match(mark.text):
            answers = [mark]
    if not answers or _is_withdrawn(answers[-1], text[answers[-1].end :]):
        return []
    other = _unmarked_alternative(answers[-1], text)
    return [*answers, answers[-1]._replace(text=other)] if other else answers
