"""The process that runs the model's program. Its replies are not trusted, and it never holds a test."""

import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from . import kernel
from .link import OPERATIONS, Link


class Program(Link):
    def run(self) -> NoReturn:
        while True:
            kind, first, second, third = self.receive()
            if kind == "script":
                self._run_script(first, second)
            else:
                self.serve(first, second, third)

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return _load(*arguments) if operation == "load" else OPERATIONS[operation](*arguments, **keywords)
        finally:
            sys.stdout.flush()

    def abort(self, reason: str) -> NoReturn:
        os._exit(1)

    def _run_script(self, sources: list[str], stdin: str) -> None:
        """Runs the program as `python program.py < input` would, and sends its exit status."""
        given = kernel.memory_file("stdin")
        os.pwrite(given, stdin.encode(errors="replace"), 0)
        os.dup2(given, 0)
        os.close(given)
        if (child := os.fork()) == 0:
            self._reader.close()
            self._writer.close()
            module = sys.modules["__main__"] = ModuleType("__main__")
            for source in sources:
                exec(compile(source, "program.py", "exec"), vars(module))
            sys.exit(0)  # by the usual way, which joins threads, runs atexit and flushes files
        self.send(["return", os.waitpid(child, 0)[1], [], None])


def warm_up() -> None:
    """Serves a few requests to itself. Python optimises code as it first runs it, and every fork would repeat that."""
    link = Program(*os.pipe(), sys.maxsize)
    with link._reader, link._writer:
        for _ in range(10):
            link.serve("load", [["def f(x): return [x, 0.5, ('',)]"], ["f"]], {})
            link.receive()
            link.serve("call", [sys.modules["solution"].f, [1]], {})
            link.receive()
    del sys.modules["solution"]


def _load(sources: list[str], names: list[str]) -> list[Any]:
    """Imports the program, so that its `__main__` block stays idle. Returns the names that it defines, and itself."""
    module = sys.modules["solution"] = ModuleType("solution")
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return [{name: vars(module)[name] for name in names if name in vars(module)}, module]
