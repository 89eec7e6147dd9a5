"""Reads a row's gold: a number, bare LaTeX, a whole worked solution, or a list."""

import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rl_dlm.errors import excerpt

from ..base import UnreadableGold
from ..cells import parse_cell
from ..final_answer import final_answers
from .reading import MAX_LENGTH, Reading, read

Gold = tuple[Reading, ...]
"""The answers that are accepted for a row. Most rows have one."""

_MISSING = ("n/a", "#n/a", "nan", "null")  # how tables say that a cell is empty


def read_gold(cell: Any) -> Gold:
    """Reads a gold, or raises UnreadableGold. The items of a list are the parts of one answer."""
    return _read_text(_as_text(cell))


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | tuple):
        return ", ".join(map(_as_text, cell))
    if isinstance(cell, float) and math.isfinite(cell):
        # A float's last two digits may be rounding error, as in 0.1 + 0.2.
        return format(Decimal(int(cell) if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"), "f")
    return str(cell).replace("inf", r"\infty") if isinstance(cell, float) else str(cell).strip()


@lru_cache(maxsize=16_384)
def _read_text(text: str) -> Gold:
    # DeepScaleR's files print a list of the spellings that they accept. With no quotes, [2,7] is an interval.
    spellings = parse_cell(text) if re.match(r"\[\s*['\"\]]", text) else text
    texts = [_as_text(each) for each in spellings] if isinstance(spellings, list) else [text]
    gold = tuple(dict.fromkeys(filter(_is_readable, map(_read_one, texts))))
    if not gold:
        raise UnreadableGold(
            f"the gold answer {excerpt(text)} cannot be read. It needs a value, with balanced braces and at most "
            f"{MAX_LENGTH:,} characters."
        )
    return gold


def _read_one(text: str) -> Reading:
    if "####" in text:
        return read(text.rpartition("####")[2].strip())
    answers = final_answers(text)
    return read(", ".join(dict.fromkeys(answer.text for answer in answers)) or text)


def _is_readable(gold: Reading) -> bool:
    if gold.letter:
        return True
    braces = re.sub(r"\\.|[^{}]", "", gold.value)
    has_value = re.search(r"\w|\\\{|[<>=∞∅]", gold.value) is not None and gold.value.lower() not in _MISSING
    return has_value and braces.count("{") == braces.count("}")
