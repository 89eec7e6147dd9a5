"""Compares what a program printed or returned with what a test case expects."""

import math
import re
from typing import Any

TOLERANCE = 1e-6
_DECIMAL = re.compile(r"[-+]?(?:\d+\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+)", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


def _close(given: float, expected: float) -> bool:
    return math.isclose(given, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _same_word(given: str, expected: str) -> bool:
    if given == expected:
        return True
    return bool(_DECIMAL.fullmatch(expected) and _NUMBER.fullmatch(given)) and _close(float(given), float(expected))


def _same_line(given: str, expected: str) -> bool:
    if given == expected:
        return True
    ours, theirs = given.split(" "), expected.split(" ")
    return len(ours) == len(theirs) and all(map(_same_word, ours, theirs))


def same_output(printed: str, expected: str) -> bool:
    """Compares line by line, but for trailing space. Only where a decimal is expected may a number be a little off."""
    ours, theirs = ([line.rstrip() for line in text.rstrip().split("\n")] for text in (printed, expected))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def same_result(given: Any, expected: Any) -> bool:
    """Compares a result with one that was stored as JSON, which has no tuples and only text as keys."""
    if isinstance(expected, list):
        return (
            isinstance(given, list | tuple) and len(given) == len(expected) and all(map(same_result, given, expected))
        )
    if isinstance(expected, dict):
        if not isinstance(given, dict) or len(given) != len(expected):
            return False
        keyed = {str(key) if type(key) is int else key: value for key, value in given.items()}
        return all(key in keyed and same_result(keyed[key], value) for key, value in expected.items())
    if isinstance(expected, float) and isinstance(given, int | float):
        return _close(given, expected)
    return isinstance(equal := given == expected, bool) and equal
