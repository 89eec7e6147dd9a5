"""Parses Python source, and finds the names that it binds."""

import ast
import warnings
from collections.abc import Iterable

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as invalid escapes, which benchmarks are full of
        return ast.parse(source)


def statements(source: str) -> list[ast.stmt]:
    """Returns the top-level statements of a model's code, or none if it is not Python."""
    try:
        return parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
    return names
