"""The process that runs sympy. It reads `[gold, answer, seconds]` on each line, and prints whether they are equal."""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

from .structures import equal_values

_MEMORY = 2 << 30


def main() -> None:
    logging.disable()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    equal_values(r"\frac{x}{2}", "0.5x")  # the first call imports and builds much
    print(flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        # Nothing handles this signal, so it ends the process even inside C. It counts CPU time, whatever the load.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply: dict[str, bool | str] = {"equal": equal_values(gold, answer)}
        except Exception as error:  # sympy raises many kinds on a model's nonsense, such as a matrix in an exponent
            reply = {"equal": False, "error": f"sympy raised {type(error).__name__}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
