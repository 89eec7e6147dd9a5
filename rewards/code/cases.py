"""Reads test cases that are data: standard input with its output, or a function's arguments with its result."""

import base64
import json
import pickletools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from rl_dlm.errors import RewardError, excerpt

from ..cells import parse_cell

INPUT_KEYS = ("input", "inputs", "stdin", "test_input")
OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output", "test_output", "expected")
MAX_PACKED_BYTES = 100_000_000

Case = Mapping[str, Any]


def unpacked(cell: Any) -> list[Any]:
    """Reads LiveCodeBench's cases: JSON, or JSON that is pickled, compressed and in base64. The pickle is not run."""
    cases = parse_cell(cell)
    if isinstance(cases, str):
        try:
            pickled = zlib.decompressobj().decompress(base64.b64decode(cases), MAX_PACKED_BYTES)
            cases = json.loads(next(value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)))
        except (ValueError, StopIteration, zlib.error):
            raise RewardError(
                f"its packed test cases are damaged, or over the limit of {MAX_PACKED_BYTES:,} bytes."
            ) from None
    return list(cases or ())


def function_name(cases: Sequence[Case], row: Case) -> str:
    """Returns the function that the cases call, or "" if they feed standard input."""
    places = [cases[0], parse_cell(cases[0].get("metadata"), True), parse_cell(row.get("metadata"), True), row]
    names = (place.get(key) for place in places if isinstance(place, Mapping) for key in ("fn_name", "func_name"))
    name = next((name for name in names if isinstance(name, str) and name), "")
    kind = cases[0].get("testtype") or cases[0].get("type") or row.get("test_method")
    if not name and kind in ("functional", "function", "function_call"):
        raise RewardError("its tests call a function, but name none. Give `func_name` in `metadata`, or `fn_name`.")
    return "" if kind in ("stdin", "stdio", "stdin_stdout") else name


def _pairs(case: Case, calls: bool) -> list[tuple[Any, Any]]:
    """Pairs inputs with outputs. An entry holds one of each, or a list of each."""
    given, expected = (
        next((case[key] for key in keys if case.get(key) is not None), None) for keys in (INPUT_KEYS, OUTPUT_KEYS)
    )
    if not isinstance(expected, list) or (calls and "output" in case):
        given, expected = ["" if given is None else given], [expected]
    if not isinstance(given, list) or len(given) != len(expected) or not expected or (None in expected and not calls):
        raise RewardError(f"each test case needs one `input` and one `output`, unlike {excerpt(dict(case))}.")
    return list(zip(given, expected, strict=True))


def _stream(value: Any) -> str:
    return ("\n".join(map(str, value)) if isinstance(value, list) else str(value)).replace("\r\n", "\n")


def stream_cases(cases: Sequence[Case]) -> tuple[tuple[str, str], ...]:
    return tuple((_stream(stdin), _stream(stdout)) for case in cases for stdin, stdout in _pairs(case, calls=False))


def _call(given: Any, expected: Any) -> tuple[Any, Any]:
    """Returns the arguments and the result. As text, they are JSON, with an argument a line."""
    if not isinstance(given, str):
        return given if isinstance(given, list) else [given], expected
    try:
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return arguments, json.loads(expected) if isinstance(expected, str) else expected
    except ValueError:
        raise RewardError(f"a call's `input` and `output` must be JSON, unlike {excerpt([given, expected])}.") from None


def call_cases(cases: Sequence[Case]) -> str:
    """Returns JSON: each call's arguments, and the lists of results that are right."""
    pairs = [pair for case in cases for pair in _pairs(case, calls=True)]
    arguments, results = zip(*(_call(*pair) for pair in pairs), strict=True)
    # Much of APPS and TACO puts each result in a list of its own, with nothing to say so.
    wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in pairs)
    return json.dumps([arguments, [results, [each[0] for each in results]] if wrapped else [results]], default=str)
