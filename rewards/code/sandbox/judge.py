"""The judge: the process that runs the tests and gives the verdict. None of the model's code runs here."""

import json
import os
import random
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from .comparing import same_output, same_result
from .frameworks import BrokenTests, TestsFailed, run_pytest, run_unittest
from .link import OPERATIONS, Link

_TESTS = "tests"  # the name of their module and file
_ERROR_LENGTH = 400  # characters


class Judge(Link):
    def __init__(self, reader: int, writer: int, limit: int, printed: int, verdict: int) -> None:
        super().__init__(reader, writer, limit)
        self._printed, self._verdict, self._offset = printed, verdict, 0
        self._stdout, self._requests = sys.stdout, 0

    def run(self, job: dict[str, Any]) -> NoReturn:
        if "script" in job:
            self._run_for_output(job["script"])
        if job["cases"]:
            self._run_cases(job["sources"], job["cases"])
        elif job["calls"]:
            self._run_calls(job)
        else:
            self._run_tests(job)
        self._finish("passed", None)

    def _run_for_output(self, sources: list[str]) -> NoReturn:
        """Runs a program that has no tests. The verdict's detail is what it printed, or its end on a failure."""
        self.send(["script", sources, "", None])
        status, output = self.receive()[1], self._new_output()
        if status != 0:
            self.abort(output[-_ERROR_LENGTH:].strip() or "the program ended with an error")
        self._finish("passed", output)

    def _run_cases(self, sources: list[str], cases: list[list[str]]) -> None:
        for number, (stdin, expected) in enumerate(cases, 1):
            self.send(["script", sources, stdin, None])
            if self.receive()[1] != 0:
                self.abort(f"case {number} ended with an error")
            if not same_output(self._new_output(), expected):
                self.abort(f"case {number} printed the wrong output")

    def _load(self, job: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Loads the program. Returns those of the tested names that it defines, and its module."""
        try:
            defined, module = self.request("load", job["sources"], job["names"])
            return {name: defined[name] for name in job["names"] if name in defined}, module
        except Exception as error:
            self.abort(f"the program raised {type(error).__name__[:40]} as it loaded")

    def _run_calls(self, job: dict[str, Any]) -> None:
        """Calls a function, or the method of that name on a new `Solution`, with each case's arguments."""
        (defined, _), name = self._load(job), job["entry_point"]
        cases, possible = json.loads(job["calls"])
        for index, arguments in enumerate(cases):
            try:
                function = getattr(defined["Solution"](), name, None) if "Solution" in defined else None
                result = (defined[name] if function is None else function)(*arguments)
                possible = [results for results in possible if same_result(result, results[index])]
            except Exception as error:
                self.abort(f"case {index + 1} raised {type(error).__name__[:40]}")
            if not possible:
                self.abort(f"case {index + 1} returned the wrong result")

    def _run_tests(self, job: dict[str, Any]) -> None:
        tests = sys.modules[_TESTS] = ModuleType(_TESTS)
        random.seed(0)
        try:
            exec(job["prelude"], vars(tests))
        except Exception as error:
            self._finish("bad_tests", f"the imports or helpers of its tests raised {type(error).__name__}.")
        defined, module = self._load(job)
        sys.modules["solution"], self._requests = _solution_module(module), 0
        for name in job["names"]:
            vars(tests).pop(name, None)
        vars(tests).update(defined)
        try:
            try:
                exec(compile(job["tests"], _TESTS, "exec"), vars(tests))
            except SystemExit as stop:  # only the tests can raise it, as `unittest.main()` does
                if stop.code and not job["framework"]:
                    raise
            exec(job["afterwards"], vars(tests))
            if job["framework"]:
                {"unittest": run_unittest, "pytest": run_pytest}[job["framework"]](tests)
        except BrokenTests as reason:
            self._finish("bad_tests", str(reason))
        except TestsFailed as reason:
            self.abort(str(reason))
        except BaseException as error:
            # No message: it could carry an expected value into the memory that later programs inherit.
            trace = error.__traceback__
            line = ""
            while trace:
                line = f" at line {trace.tb_lineno}" if trace.tb_frame.f_code.co_filename == _TESTS else line
                trace = trace.tb_next
            self.abort(f"the tests raised {type(error).__name__[:40]}{line}")
        if job["must_call"] and not self._requests:
            self._finish("bad_tests", "its tests never call the program, so any would pass.")

    def request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._requests += operation != "getattr"
        try:
            return super().request(operation, *arguments, **keywords)
        finally:
            printed = self._new_output()
            if sys.stdout is not self._stdout:  # a test is capturing what the program prints
                sys.stdout.write(printed)

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs the program's request on an object that a test passed to it. Nothing else can be reached through it."""
        if type(operation) is not str or not arguments or self._local_objects.get(id(arguments[0])) is not arguments[0]:
            self.abort("the program reached into the tests")
        target, *rest = arguments
        from_tests = type(target).__module__ == _TESTS
        if operation in ("getattr", "setattr"):
            name = rest[0]
            if not from_tests or type(name) is not str or name.startswith("_"):
                raise AttributeError(name)
            if operation == "setattr" and isinstance(getattr(type(target), name, None), FunctionType):
                raise AttributeError(name)
        elif not (from_tests or operation in ("call", "bool", "hash", "eq") or isinstance(target, Iterator)):
            raise TypeError(f"cannot {operation} an object of the tests")
        return OPERATIONS[operation](*arguments, **keywords)

    def abort(self, reason: str) -> NoReturn:
        self._finish("failed", reason)

    def _new_output(self) -> str:
        size = os.fstat(self._printed).st_size
        if size >= self._limit:
            self.abort("it printed more than the output limit")
        data = os.pread(self._printed, max(0, size - self._offset), self._offset)
        self._offset = size
        return data.decode(errors="replace")

    def _finish(self, verdict: str, detail: str | None) -> NoReturn:
        with open(self._verdict, "wb") as pipe:  # noqa: PTH123 (it is a descriptor)
            pipe.write(json.dumps({"verdict": verdict, "detail": detail}).encode() + b"\n")
        os._exit(0)


def _solution_module(remote: Any) -> ModuleType:
    """Makes what tests import as `solution`. A star import adds nothing, so the program cannot replace their names."""

    deleted: set[str] = set()  # mock.patch puts an original back only if it is gone after a deletion

    class Solution(ModuleType):
        __all__ = ()

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or name in deleted:
                raise AttributeError(name)
            return getattr(remote, name)

        def __setattr__(self, name: str, value: Any) -> None:
            deleted.discard(name)
            setattr(remote, name, value)

        def __delattr__(self, name: str) -> None:
            deleted.add(name)

    return Solution("solution")
