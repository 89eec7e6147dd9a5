"""Finds the marked answers of a completion, in linear time: boxes, `<answer>` tags, and sentences after a label."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# The stop, pad and mask tokens of published models, which a file of saved generations may hold.
_HIDDEN_TOKEN = re.compile(
    r"<end_of_turn>|<\uff5cend\u2581of\u2581sentence\uff5c>"
    r"|<\|(?:eo[stm](?:_id)?|im_end|role_end|end|return|endoftext|end_of_text|pad|(?:mdm_)?mask|MASK)\|>"
)
_EMOJI = "\u200b-\u200d\u20e3\u231a\u231b\u23e9-\u23fa\u2600-\u27bf\u2b00-\u2bff\ufe0f\ufeff\U0001f000-\U0001faff"
_EMPHASIS = re.compile(r"(?<![\w)}*^])(\*{1,3}|_{1,2})(?=[^\s*_])(.{1,200}?)(?<=[^\s^])\1(?![\w(\\])")
_STRAY_MARK = re.compile(rf"[{_EMOJI}`]|\A\s*\*+|(?<![\s^*])\*+(?=[.!]?\s*\Z)|(?<=\w)\*\*(?= [A-Za-z]{{2}})")

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,9}\{|(?: {1,9}|(?=[\\\d]))([^$\s][^$\n]{0,80}(?=\$)|[^$\s]{1,80}))")
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_PLACEHOLDERS = ("", "...", "…", r"\dots", r"\ldots")

_FINAL = "(?:final|correct|corrected|right|actual|true|real|revised|best|closest)"
_GAP = r"[\s*_]{1,9}"
_LABEL = re.compile(
    r"^[ \t]{0,9}(?-i:A):"
    # A Markdown heading is no answer.
    rf"|(?<!#)####(?![ \t*{_EMOJI}]{{0,9}}(?:#|(?!(?:yes|no|true|false)\W*$)[a-z-]{{2,30}}[ :*]|\d+\. \S))"
    rf"|\b(?:(?:the|my|our){_GAP}(?:{_FINAL}{_GAP})?|{_FINAL}{_GAP})answer(?: to th[ei]s? \w+)?{_GAP}"
    r"(?:is|(?:should|must|would) be)\b[*:]{0,3}"
    r"|\bthe (?:correct|right|best) (?:option|choice) is\b"
    rf"|(?:^[ \t*_#{_EMOJI}]{{0,9}}|\b{_FINAL} |(?<=[.,;!>])[ *]{{0,3}}|(?<!the )\b(?=(?-i:A)))"
    r"answer[*_]{0,2} ?[:\uff1a]"
    rf"|(?:^[ \t*#{_EMOJI}]{{0,9}}(?:final )?|(?<=: )final )answer[ *]{{0,9}}$",
    re.IGNORECASE | re.MULTILINE,
)
# Every label holds one of these, which are far quicker to find.
_LABEL_WORD, _MAX_LABEL = re.compile("nswer|NSWER|####|A:|ption|hoice"), 50
_LATER_OPTION = re.compile(r"^[ \t]{0,9}[B-J]:", re.MULTILINE)
_LIST_OF_OPTIONS = re.compile(r"[\s:]{0,9}\n\(?A[.):].{0,200}\n\(?B[.):]")
_NEGATED_OR_HYPOTHETICAL = re.compile(
    r"(?:\b(?:if|whether|unless|suppose|assume|doubt|not|never)|n't)\b"
    r"(?:(?! [-\u2013\u2014] | so | but | and | then | therefore )[^.,;:!?\n\u2014])*\Z",  # within one clause
    re.IGNORECASE,
)
_ADVERB = "(?:actually|therefore|thus|then|indeed|clearly|simply|just|exactly|(?:most )?likely)"
_BEFORE_STATEMENT = re.compile(rf"(?:[\s:}}\u2192{_EMOJI}]|[*_]+(?=[\s:])|{_ADVERB},?(?= )|~~[^~]*~~)*")
_SENTENCE_END = re.compile(
    rf"[\n\u3002\u220e{_EMOJI}]|</\w+>|(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bsq)(?<!\bRs)[.][*_\"]*(?:\s|$)|(?<=[*_$])!"
    r"|(?<=!)\s+(?=[A-Z][a-z ]\w)|,? (?:because|since|which|where|as(?! well))\b|, not\b|(?:;| \u2014) (?=[a-z]{2})"
    r"|,\s(?:so|and we|thus|hence)\b(?=[^\d\n]{0,200}(?:[.\n]|$))"  # unless it goes on to another number
)
# A displayed formula, a fenced block or a grid of digits may span several lines.
_BLOCK = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|```.*?```|(?:\d[\d |,]{3,}\n){3,}\d[\d |,]{3,}", re.DOTALL)
_MAX_STATEMENTS, _MAX_SENTENCE = 20, 2100

_ONLY_MENTIONED = re.compile(r"(?:\b(?:not|than)\s[\s$*\\(]*|[ $]-)\Z")
OR = r"(?:or|alternatively|otherwise|maybe|perhaps|possibly|(?:could|might|may) (?:also |instead )?be)"
"""The words that offer an alternative."""


class Answer(NamedTuple):
    """A marked answer, and where its markup starts and ends. The text is empty for a box that never closes."""

    text: str
    start: int
    end: int
    marker: str
    """`box`, `tag` or the words of a label. A box that follows a label directly has both."""

    @property
    def is_stated(self) -> bool:
        """Whether it is a sentence after a label, and not the inside of a box or a tag."""
        return not self.marker.endswith(("box", "tag"))


def without_special_tokens(text: str) -> str:
    """Removes stop, pad and mask tokens. Any other token may be part of an answer, as `</s>` is after `<s>`."""
    text = _HIDDEN_TOKEN.sub("", text)
    return text if "<s>" in text else text.replace("</s>", "")


def without_decoration(text: str) -> str:
    """Removes emoji, and Markdown's emphasis and code marks. The stars of `2*3`, `2 ** 3` and `x^*` stay."""
    return _STRAY_MARK.sub("", _EMPHASIS.sub(r"\2", text)).strip()


def respell(text: str, spellings: Iterable[tuple[str, Any]]) -> str:
    """Replaces each pattern in turn, by a template or a function as `re.sub` takes."""
    for pattern, replacement in spellings:
        text = re.sub(pattern, replacement, text)
    return text


def _boxes(text: str) -> list[Answer]:
    """Finds the innermost boxes, other than empty ones and echoes of the prompt's `\\boxed{...}`."""
    found: list[Answer] = []
    for box in reversed(list(_BOX.finditer(text))):
        limit = found[-1].start if found else len(text)
        if box[1]:  # without braces
            if not _PROSE.search(box[1]):
                found.append(Answer(box[1].strip().rstrip(".,"), *box.span(), "box"))
        elif (end := _closing_brace(text, box.end(), limit)) is None:
            if found:
                break  # this box and what precedes it are not closed before the next
            return [Answer("", box.start(), len(text), "box")]
        elif (content := text[box.end() : end].strip()) not in _PLACEHOLDERS:
            found.append(Answer(content, box.start(), end + 1, "box"))
    return found[::-1]


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _tags(text: str) -> Iterator[Answer]:
    opening = None
    for tag in _TAG.finditer(text):
        if tag[1] and opening and (content := text[opening.end() : tag.start()].strip()) not in _PLACEHOLDERS:
            yield Answer(content, opening.start(), tag.end(), "tag")
        opening = None if tag[1] else tag


def last_box(text: str) -> Answer | None:
    """Finds the last `\\boxed{}` that holds anything."""
    return next(reversed(_boxes(text)), None)


def last_tag(text: str) -> Answer | None:
    """Finds the last `<answer>` tag that is closed."""
    return next(reversed(list(_tags(text))), None)


def _sentence(text: str, start: int, limit: int) -> tuple[str, int]:
    """Returns the sentence or block that begins at `start`, and where it ends."""
    window = text[start : min(limit, start + _MAX_SENTENCE)]
    rest = _BEFORE_STATEMENT.sub("", window, count=1)
    block = _BLOCK.match(rest)
    sentence = block[0] if block else _SENTENCE_END.split(rest, maxsplit=1)[0]
    sentence = sentence[: _closing_brace(sentence, 0, len(sentence))]  # the label may stand inside \text{}
    return sentence.strip(), start + len(window) - len(rest) + len(sentence)


def _labels(text: str) -> Iterator[re.Match[str]]:
    """Yields the labels that assert something. Beside a line that starts with `B:`, `A:` is only an option."""
    if not (word := _LABEL_WORD.search(text)):
        return
    for label in list(_LABEL.finditer(text, max(0, word.start() - _MAX_LABEL)))[-_MAX_STATEMENTS:]:
        before = text[max(0, label.start() - 80) : label.start()]
        is_doubted = re.search(r"\b(?:is|be)\b", label[0]) and _NEGATED_OR_HYPOTHETICAL.search(before)
        is_option = label[0].strip() == "A:" and _LATER_OPTION.search(text)
        if not (is_doubted or is_option or _LIST_OF_OPTIONS.match(text, label.end())):
            yield label


def marked_answers(text: str) -> list[Answer]:
    """Finds every marked answer, in order. A tag that holds a box or a label gives way to it."""
    marks = [box for box in _boxes(text) if not _ONLY_MENTIONED.search(text[max(0, box.start - 12) : box.start])]
    marks += [tag for tag in _tags(text) if not last_box(tag.text) and not any(_labels(tag.text))]
    marks = sorted(marks, key=lambda mark: mark.start)[-_MAX_STATEMENTS:]
    for label in reversed(list(_labels(text))):
        if any(mark.start < label.end() <= mark.end for mark in marks):
            continue
        index = sum(mark.start < label.end() for mark in marks)
        limit = marks[index].start if index < len(marks) else len(text)
        marker = " ".join(re.findall(r"[a-z]+|####", label[0].lower()))
        if index < len(marks) and not re.search(r"[^\W_]", text[label.end() : limit].replace("\\text", "")):
            marks[index] = marks[index]._replace(start=label.start(), marker=f"{marker} {marks[index].marker}")
            continue
        sentence, end = _sentence(text, label.end(), limit)
        if end == limit < len(text) and (alternative := re.search(rf"\W*\b{OR}\W*\Z", sentence, re.IGNORECASE)):
            sentence, end = sentence[: alternative.start()], end - len(alternative[0]) - 1
        marks.insert(index, Answer(sentence, label.start(), end, marker))
    return marks
