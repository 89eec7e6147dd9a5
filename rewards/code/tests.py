"""Reads the tests of a row: asserts, pytest or unittest files, HumanEval, MBPP, or cases of inputs and outputs."""

import ast
import builtins
import re
import sys
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from rl_dlm.errors import RewardError, excerpt

from ..cells import Row, cell, parse_cell
from .cases import Case, call_cases, function_name, stream_cases, unpacked
from .fences import fenced_blocks
from .sandbox.launch import packages
from .syntax import bound_names, parse

_SOURCE_COLUMNS = ("tests", "test_list", "test", "test_code", "test_cases", "input_output", "verification_info")
_PACKED_COLUMNS = ("public_test_cases", "private_test_cases")
_OUTPUT_COLUMNS = ("outputs", "stdout", "expected_output", "test_output")
TEST_COLUMNS = (*_SOURCE_COLUMNS, *_PACKED_COLUMNS, *_OUTPUT_COLUMNS)
SOLUTION = "solution"
"""The module as which tests may import the program."""
# Problems from contest sites take these for granted, in their starter code too.
_CONTEST_MODULES = (
    "typing",
    "collections",
    "itertools",
    "functools",
    "heapq",
    "bisect",
    "operator",
    "math",
    "builtins",
)
_CONTEST_IMPORTS = (
    "".join(f"from {name} import *\n" for name in _CONTEST_MODULES)
    + "import "
    + ", ".join((*_CONTEST_MODULES, "re", "string", "sys"))
)
_CHECKS = re.compile("assert|raises|warns|fail|exit|expect", re.IGNORECASE)
_PYTEST_FIXTURES = {"capsys", "capfd", "caplog", "monkeypatch", "tmp_path", "tmpdir", "request"}
_PYTEST_HOOKS = re.compile(r"(setup|teardown)_(module|function)|(setUp|tearDown)Module")
# What tests often use without importing it. The program must not be the one to supply it.
_USUAL_IMPORTS = {
    "np": "import numpy as np",
    "numpy": "import numpy",
    "pytest": "import pytest",
    "isclose": "from math import isclose",
    "deepcopy": "from copy import deepcopy",
    "Decimal": "from decimal import Decimal",
    **{name: f"from collections import {name}" for name in ("OrderedDict", "defaultdict", "deque")},
    **{name: f"from typing import {name}" for name in ("Any", "Dict", "List", "Optional", "Set", "Tuple", "Union")},
}


class Tests(NamedTuple):
    """A row's tests, as the judge runs them. One of `cases`, `calls` and `tests` is set."""

    cases: tuple[tuple[str, str], ...] = ()
    tests: str = ""
    names: tuple[str, ...] = ()
    """The names that the tests take from the program."""
    prelude: str = ""
    """Trusted imports and helpers, run before the tests."""
    framework: str = ""
    """`unittest` or `pytest`, if one of them must run the tests."""
    imports: str = ""
    stub: str = ""
    """The start of the program, which a HumanEval prompt gives."""
    entry_point: str = ""
    calls: str = ""
    """The cases of the function `entry_point`, as JSON."""
    must_call: bool = False
    """Whether the tests are written to call the program, so that a run in which they do not has checked nothing."""
    afterwards: str = ""
    """Calls of the test functions, which run once the source has."""


def read_tests(row: Row) -> Tests | None:
    """Reads a row's tests, or returns None if it has none. Raises RewardError if they are malformed."""
    tests = parse_cell(cell(row, *_SOURCE_COLUMNS), objects=True)
    if not tests and cell(row, *_PACKED_COLUMNS) is not None:
        tests = [case for column in _PACKED_COLUMNS for case in unpacked(cell(row, column))]
    if not tests and cell(row, *_OUTPUT_COLUMNS) is not None:
        tests = {key: parse_cell(v) if re.search("puts$|^test_.*put$", key) else v for key, v in row.items()}
    if tests is None:
        return None
    if isinstance(tests, Mapping):
        tests = tests.get("test_cases") or [tests]
    if not isinstance(tests, str | list | tuple) or not tests:
        raise RewardError(f"its tests are {excerpt(tests)}. Give assert statements, or inputs with their outputs.")
    if not isinstance(tests, str) and all(isinstance(case, Mapping) for case in tests):
        return _of_cases(tests, row)
    entry_point = str(cell(row, "entry_point") or "").strip()
    return _analyse(
        f"{_source(cell(row, 'test_setup_code'))}\n{_source(tests)}".lstrip("\n"),
        _source(parse_cell(cell(row, "test_imports"), objects=True)),
        entry_point,
        _prompt_text(cell(row, "starter_code", "prompt")) if entry_point else "",
    )


def _source(value: Any) -> str:
    parts = [value] if isinstance(value, str) else value or []
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise RewardError(f"its tests hold {excerpt(value)}, which is not Python source.")
    return "\n".join(textwrap.dedent(part.replace("\r\n", "\n")) for part in parts)


def _of_cases(cases: Sequence[Case], row: Row) -> Tests:
    if name := function_name(cases, row):
        return Tests(calls=call_cases(cases), entry_point=name, names=("Solution", name), imports=_CONTEST_IMPORTS)
    return Tests(cases=stream_cases(cases))


def _prompt_text(prompt: Any) -> str:
    return str(prompt[-1].get("content", "")) if isinstance(prompt, list) and prompt else str(prompt or "")


@lru_cache(maxsize=4096)
def _analyse(source: str, imports: str, entry_point: str, prompt: str) -> Tests:
    """Works out what runs the tests, which names they take from the program, and which imports they lack."""
    stub = _find_stub(prompt, entry_point)
    try:
        tree, trusted = parse(source), parse(f"{imports}\n{stub}")
        with warnings.catch_warnings(action="ignore"):
            compile(tree, "tests", "exec")  # the parser lets a stray `return` or `await` through
    except (SyntaxError, ValueError, RecursionError) as error:
        raise RewardError(f"its tests are not valid Python: {error}.") from None
    framework = _framework(tree, entry_point)
    calls = "" if framework == "pytest" else _calls_of_tests(tree, entry_point, framework)
    source = _with_main_blocks(source, tree, has_runner=bool(framework or calls))
    nodes = list(ast.walk(parse(source + calls)))
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes) and not any(map(_CHECKS.search, called)):
        raise RewardError(f"its tests check nothing: {excerpt(source)}. Write them as assert statements.")
    _require_modules([*tree.body, *parse(imports).body])

    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    free = (
        used
        - bound_names(nodes)
        - bound_names(trusted.body + [n for top in trusted.body for n in _binding_nodes(top)])
        - {entry_point}
    )
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    supplied = {name: f"import {name}" for name in free & dotted & sys.stdlib_module_names}
    supplied |= {name: _USUAL_IMPORTS[name] for name in free & _USUAL_IMPORTS.keys()}
    names = free - supplied.keys() - vars(builtins).keys()
    names |= _imported_from_solution(nodes)
    if entry_point:
        names.add(entry_point.partition("(")[0])
    elif not names:  # the function under test is named like a builtin, as MBPP's `sum` is
        names = _innermost_call(tree, free)
    if not names and SOLUTION not in bound_names(nodes):
        raise RewardError(f"its tests use nothing of the program, so any would pass: {excerpt(source)}.")
    prelude = "\n".join([stub, imports, *sorted(supplied.values())])
    must_call = bool(names & called or entry_point)
    names_in_order = tuple(sorted(names))
    return Tests((), source, names_in_order, prelude, framework, imports, stub, entry_point, "", must_call, calls)


def _with_main_blocks(source: str, tree: ast.Module, has_runner: bool) -> str:
    """Switches on each `__main__` block, unless it only starts tests that are run anyway. Lines keep their numbers."""
    lines = source.split("\n")
    for node in tree.body:
        is_main = isinstance(node, ast.If) and {"__name__", "'__main__'"} <= set(ast.unparse(node.test).split())
        if is_main and (not has_runner or any(isinstance(inner, ast.Assert) for inner in ast.walk(node))):
            lines[node.lineno - 1] = lines[node.lineno - 1].replace("__name__", "'__main__'")
    return "\n".join(lines)


def _is_called(name: str, tree: ast.Module) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def _required(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    return [argument.arg for argument in function.args.args[: len(function.args.args) - len(function.args.defaults)]]


def _framework(tree: ast.Module, entry_point: str) -> str:
    """Names what must run the tests, or returns "" if calling their functions does. pytest is slow to start."""
    framework, source = "", ast.unparse(tree)
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            has_tests = any(getattr(member, "name", "").startswith("test") for member in node.body)
            if "TestCase" in str(list(map(ast.unparse, node.bases))):
                framework = "unittest"
            elif re.search("^Test|Tests?$", node.name) and (has_tests or not _is_called(node.name, tree)):
                return "pytest"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            required = _required(node)
            takes_fixtures = len(required) > bool(entry_point) or not _PYTEST_FIXTURES.isdisjoint(required)
            needs_pytest = takes_fixtures or node.decorator_list or isinstance(node, ast.AsyncFunctionDef)
            if node.name.startswith("test") and needs_pytest and not _is_called(node.name, tree):
                return "pytest"
            if _PYTEST_HOOKS.fullmatch(node.name):
                return "pytest"
    uses_pytest = re.search(r"\bpytest\.(?!raises|approx|main)|\bpytestmark\b|from pytest import", source)
    return "pytest" if uses_pytest and re.search(r"(?m)^\s*def test", source) else framework


def _imported_from_solution(nodes: Sequence[ast.AST]) -> set[str]:
    aliases = {node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name == SOLUTION}
    names = set()
    for node in nodes:
        match node:
            case ast.ImportFrom(module, imported) if module == SOLUTION:
                names |= {alias.name for alias in imported} - {"*"}
            case ast.Attribute(ast.Name(module), name) if module in aliases:
                names.add(name)
    return names


def _require_modules(body: list[ast.stmt]) -> None:
    """Refuses tests that import what is not installed, since every program would fail them."""
    modules = [alias.name for node in body if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in body if isinstance(node, ast.ImportFrom)]
    for name in sorted({module.partition(".")[0] for module in modules} - {SOLUTION, "", *sys.stdlib_module_names}):
        if PathFinder.find_spec(name, packages()) is None:
            raise RewardError(
                f"its tests import {name}, which is not in site-packages. Install it there, without --editable, "
                f"or if it is the program, write `{SOLUTION}`."
            )


def _binding_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Returns the nodes of a top-level statement that bind names in the module."""
    return list(ast.walk(statement)) if isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign) else []


def _innermost_call(tree: ast.AST, names: set[str]) -> set[str]:
    for child in ast.iter_child_nodes(tree):
        if found := _innermost_call(child, names):
            return found
    return {tree.func.id} & names if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) else set()


def _calls_of_tests(tree: ast.Module, entry_point: str, framework: str) -> str:
    """Writes calls to the test functions, since a test that never runs, or whose failure is caught, passes anything."""
    calls = ""
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef) or not node.name.startswith(("check", "test")):
            continue
        required = _required(node)
        if node.name.startswith("test") and not required:
            calls += f"\n{node.name}()"
        elif not _is_called(node.name, tree):
            if len(required) > bool(entry_point):
                raise RewardError(f"its tests define {node.name}() but never call it. Call it, or add `entry_point`.")
            calls += f"\n{node.name}({entry_point if node.args.args else ''})"
    inert = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    if not calls and not framework and all(isinstance(node, inert) for node in tree.body):
        raise RewardError("its tests only define things, so any program would pass. Add assert statements.")
    return calls


def _find_stub(prompt: str, entry_point: str) -> str:
    """Finds the prompt's code, up to the signature and docstring of the function to write, even inside a template."""
    if f"def {entry_point}(" not in prompt:
        return ""
    for text in [prompt, *reversed(fenced_blocks(prompt))]:
        if not (start := re.search(r"(?m)^(?:import|from|def|class) ", text)):
            continue
        lines = text[start.start() :].rstrip().split("\n")
        for end in range(len(lines), max(0, len(lines) - 20), -1):  # instructions may follow the code
            for ending in ("\n", "\n    pass\n"):
                with suppress(SyntaxError, ValueError):
                    body = parse(stub := "\n".join(lines[:end]) + ending).body
                    if body and isinstance(body[-1], ast.FunctionDef) and body[-1].name == entry_point:
                        return stub
    return ""
