"""Compares LaTeX answers with math-verify. Runs as a script: `[gold, answer, seconds]` in, a verdict out."""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify


@lru_cache(maxsize=4096)
def read(latex: str) -> Any:
    found = parse(
        rf"\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], "no_fallback", "first_match", None
    )
    return found[0] if found else None


def compare(gold: str, answer: str) -> str:
    if read(gold) is None:
        return "bad_gold"
    return (
        "equal" if read(answer) is not None and verify(read(gold), read(answer), timeout_seconds=None) else "different"
    )


def main() -> None:
    logging.disable()
    print(flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(compare(gold, answer)), flush=True)


if __name__ == "__main__":
    main()
