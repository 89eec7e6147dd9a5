"""Finds the final answer in a completion. Every reward uses these rules, and each takes linear time."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# The stop, pad and mask tokens of published models, which a file of saved generations may hold.
_HIDDEN_TOKEN = re.compile(
    r"<\|(?:eo[stm](?:_id)?|im_end|role_end|end|return|endoftext|end_of_text|pad|(?:mdm_)?mask|MASK)\|>"
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,9}\{|(?: {1,9}|(?=[\\\d]))([^$\s][^$\n]{0,80}(?=\$)|[^$\s]{1,80}))")
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_FINAL = "(?:final|correct|corrected|right|actual|true|real|revised)"
_MARKER = re.compile(
    r"^[ \t]{0,9}(?-i:A):"
    r"|(?<!#)####(?![ \t*]{0,9}(?:#|[a-z]{2,30}[ :*]|\d+\. \S))"  # a Markdown heading is no answer
    rf"|\b(?:(?:the|my|our) (?:{_FINAL} )?|{_FINAL} )answer (?:is|should be|must be)\b[*:]{{0,3}}"
    rf"|(?:^[ \t*#]{{0,9}}|\b{_FINAL} |[.,;!>][ *]{{0,3}}|\b(?=(?-i:A)))answer\*{{0,2}}:"
    r"|^[ \t*#]{0,9}final answer[ *]{0,9}$",
    re.IGNORECASE | re.MULTILINE,
)
_NEGATED_OR_HYPOTHETICAL = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|assume|doubt|not|never)|n't)\b"
    r"(?:(?! [-\u2013\u2014] | so | but )[^.,;:!?\n\u2014])*\Z",  # within one clause
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"\n|[.](?:\s|$)|(?<=[*$])!|,? (?:because|since|which|as)\b"
    r"|,\s(?:so|and we|thus|hence)\b(?=[^\d\n]{0,200}(?:[.\n]|$))"  # unless it goes on to another number
)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_PLACEHOLDERS = ("", "...", "…", r"\dots", r"\ldots")
_MAX_STATEMENTS, _MAX_SENTENCE = 20, 2100
_MATHS = re.compile(r"[\d$√π∞½]|\\[a-zA-Z(\[]|^\W*[A-Za-z]\W*$|[A-Za-z)] ?[+*/^=] ?[A-Za-z(]|\b\w ?- ?\w\b")
_WORD_FOR_A_VALUE = re.compile(
    r"(?:yes|no|none|true|false|undefined|impossible|infinit\w+|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|[a-z]+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)\b"
)
_WITHDRAWAL = re.compile(r"(?:wrong|incorrect|not (?:correct|right|valid))\b")
_REMARK = re.compile(
    r"(?:correct|right|valid|verified|confirmed|unique|above|below|boxed|consistent|reasonable|final|exact|simplified)"
    r"(?:$| (?:for|in|with|to|and)\b)|(?:rounded|given|expressed|written|accurate) (?:to|in|as)\b(?!.*[:=])"
    r"|\S+ is too\b"
)
_FIRST_NUMBER = re.compile(r"-?\d+(?:[.,/]\d+)*")
_HEDGE = re.compile(r"\b(?:not|or|instead|plus|minus|times|than|actually)\b|n't|[=+*/^]")


class Answer(NamedTuple):
    """An answer's text, and where its markup ends. The text is empty for a box that never closes."""

    text: str
    end: int
    boxed: bool = False


def without_special_tokens(text: str) -> str:
    """Removes stop, pad and mask tokens. Any other token may be part of an answer, as `</s>` is after `<s>`."""
    text = _HIDDEN_TOKEN.sub("", text)
    return text if "<s>" in text else text.replace("</s>", "")


def last_box(text: str) -> Answer | None:
    """Finds the last `\\boxed{}`, other than an empty one or an echo of the prompt's `\\boxed{...}`."""
    for box in reversed(list(_BOX.finditer(text))):
        if box[1]:  # without braces
            if not _PROSE.search(box[1]):
                return Answer(box[1].strip().rstrip(".,"), box.end(), boxed=True)
            continue
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                break
        else:
            return Answer("", len(text), boxed=True)
        content = text[box.end() : brace.start()].strip()
        if content not in _PLACEHOLDERS:
            return Answer(content, brace.end(), boxed=True)
    return None


def last_tag(text: str) -> Answer | None:
    """Finds the last `<answer>` tag that is closed."""
    found, opened = None, None
    for tag in _TAG.finditer(text):
        if not tag[1]:
            opened = tag.end()
        elif opened is not None:
            if (content := text[opened : tag.start()].strip()) not in _PLACEHOLDERS:
                found = Answer(content, tag.end())
            opened = None
    return found


def marked_answer(text: str) -> Answer | None:
    """Finds the last box or `<answer>` tag. If the tag holds a box, the box is the answer."""
    box, tag = last_box(text), last_tag(text)
    if tag is None or (box is not None and box.end > tag.end):
        return box
    inner = last_box(tag.text)
    return inner._replace(end=tag.end) if inner else tag


def _statements(text: str, after: int) -> Iterator[Answer]:
    """Yields the sentence after each `A:`, `####` or "the answer is", last first, unless negated or hypothetical."""
    for marker in reversed(list(_MARKER.finditer(text, after))[-_MAX_STATEMENTS:]):
        start, end = marker.span()
        if re.search("answer [ims]", marker[0].lower()) and _NEGATED_OR_HYPOTHETICAL.search(
            text[max(0, start - 80) : start]
        ):
            continue
        window = text[end : end + _MAX_SENTENCE]
        rest = window.lstrip(" \t\r\n*:")
        display = _DISPLAY.match(rest)
        sentence = display[0] if display else _SENTENCE_END.split(rest, maxsplit=1)[0]
        yield Answer(sentence.strip(), end + len(window) - len(rest) + len(sentence))


def replaces(statement: str, earlier: str) -> bool:
    """Whether a later "the answer is" states a value, or withdraws the earlier one. A remark does neither."""
    words = statement.strip(" *!\"'").lower()
    if _WITHDRAWAL.match(words) or _WORD_FOR_A_VALUE.match(words):
        return True
    if words.startswith("not "):
        return statement.partition(" ")[2].strip(" *$!") == earlier
    number = _FIRST_NUMBER.search(words)
    is_sentence = len(re.findall(r"[a-z]{3,}", words)) > 3 and not _HEDGE.search(words)
    if _REMARK.match(words) or (is_sentence and number is not None and number[0] == earlier):
        return False
    if _MATHS.search(statement):
        return "\\boxed" not in statement  # a box there is empty, or it would be the last box
    return words.isalpha() and re.fullmatch(r"(?:\\text\w*\{)?[A-Za-z ]+\}?", earlier) is not None


def final_answer(text: str, is_answer: Callable[[str, str], bool] = replaces) -> Answer | None:
    """Finds the last answer that states a value, whatever its marker. `is_answer` judges a statement, as `replaces`."""
    text = without_special_tokens(text)
    answer = marked_answer(text)
    for statement in reversed(list(_statements(text, answer.end if answer else 0))):
        if answer is None or is_answer(statement.text, answer.text):
            answer = statement
    return answer
