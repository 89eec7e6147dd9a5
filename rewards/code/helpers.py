"""Finds what a program uses from the other code blocks of its completion: imports, constants and functions."""

import ast
import builtins
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from .syntax import DEFINITIONS, bound_names, statements

MAX_BLOCKS = 16


class Statement(NamedTuple):
    """A top-level statement, and the module's names that it touches."""

    source: str
    binds: set[str]
    fills: set[str]
    """The names whose value it changes, by a method or by assigning to an item."""
    needs: set[str]


def _analysed(statement: ast.stmt) -> Statement:
    nodes = list(ast.walk(statement))
    bound = bound_names(nodes)
    needs = {node.id for node in nodes if isinstance(node, ast.Name)} - bound - vars(builtins).keys()
    needs |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    if isinstance(statement, DEFINITIONS):
        return Statement(ast.unparse(statement), {statement.name}, set(), needs)
    fills = set()
    for node in nodes:
        match node:
            case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))):
                fills.add(name)
    return Statement(ast.unparse(statement), bound, fills, needs)


def _statements(block: str) -> list[Statement]:
    with suppress(ValueError, RecursionError):
        return list(map(_analysed, statements(block)))
    return []


def helpers_for(program: str, others: Sequence[str], tested: Sequence[str]) -> str:
    """Returns the statements of other blocks that define what the program or its tests lack, in their order.

    Each name comes from the last block that binds it. Drafts and usage examples in those blocks are left out.
    """
    if not others:
        return ""
    own, blocks = _statements(program), [_statements(block) for block in others[-MAX_BLOCKS:]]
    bindings = [(statement, block) for block in blocks for statement in block]
    bindings.sort(key=lambda pair: not pair[0].source.startswith("from "))  # an example may import what a block defines
    last_block = {name: block for statement, block in bindings for name in statement.binds}
    known = set[str]().union(*(statement.binds for statement in own))
    missing, chosen = set(tested).union(*(statement.needs for statement in own)) - known, set()
    while missing:
        known.add(name := missing.pop())
        name = name if name in last_block else "*"  # a star import may be what supplies it
        for statement in last_block.get(name, ()):
            if name in statement.binds | statement.fills:
                chosen.add(id(statement))
                missing |= statement.needs - known
    return "\n".join(statement.source for block in blocks for statement in block if id(statement) in chosen)
