"""Finds the one program of a completion. Its code is never renamed or trimmed.

The program is the last Python code block that does what the tests need: it defines a name that they use, or for tests
of standard input it reads the input and prints. Other blocks, such as examples and earlier attempts, are not run, and
supply only the imports, constants and functions that the program lacks. If no block qualifies, the program is the last
one that returns or prints. Code that comes before any fence counts as a block.
"""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence

from ..answers import without_special_tokens
from .fences import fenced_blocks
from .helpers import helpers_for
from .syntax import DEFINITIONS, statements

_FIRST_FENCE = re.compile(r"^(?:[^#`\n]*+(```+)|[ \t>]*+~~~|<answer>)(.*)", re.MULTILINE)
_READS = {"input", "raw_input", "stdin", "fileinput", "/dev/stdin"}
_PRINTS = {"print", "pprint", "stdout", "write", "writelines"}
_FAKES_INPUT = {"builtins.input", "sys.stdin"}


def find_program(text: str, names: Sequence[str], needs_all: bool, is_script: bool) -> tuple[str, str]:
    """Returns the helpers that the program takes from the text's other code blocks, and the program.

    `needs_all` says whether the tests use every one of the `names`, or any one. A script is run on standard input.
    """
    text = without_special_tokens(text).replace("\r\n", "\n")
    blocks = _blocks(text)
    if len(blocks) < 2:
        return "", blocks[0] if blocks else text
    plain = [textwrap.dedent(block) for block in blocks]
    attempts = _are_scripts(plain) if is_script else [any(defines(code, name) for name in names) for code in plain]
    gives_result = re.compile(r"\bprint\(|\.write\(" if is_script else r"\b(?:return|yield)\b")
    ranks = [
        (attempt, attempt or bool(gives_result.search(code))) for attempt, code in zip(attempts, plain, strict=True)
    ]
    index = max(range(len(blocks)), key=lambda index: (ranks[index], index))
    others = [code for code in plain if code != plain[index]]
    return helpers_for(plain[index], others, names if needs_all else ()), blocks[index]


def _blocks(text: str) -> list[str]:
    if not (fence := _FIRST_FENCE.search(text)):
        return fenced_blocks(text)
    head = text[: max(fence.start(1), fence.start())]
    is_code = statements(head) or (_is_indented(head) and statements(f"def body():\n{head}"))
    if not is_code or not re.search(r"\w\(|\b(?:return|import)\b| = ", head):
        return fenced_blocks(text)
    prompt_opened_the_fence = fence[1] and not fence[2].strip() and text.count("```") % 2
    return [head, *fenced_blocks(text[fence.end() if prompt_opened_the_fence else len(head) :])]


def _is_indented(code: str) -> bool:
    return code.lstrip("\n").startswith((" ", "\t"))


def defines(code: str, name: str) -> bool:
    """Tells whether code binds a name at its top level. An import counts only from the standard library."""
    name = re.escape(name)
    imported_from = re.findall(rf"(?m)^from (\w+)[\w.]* import .*\b{name}\b", code)
    is_bound = re.search(rf"(?m)^(?:(?:async )?def|class) +{name}\b|^{name} *=(?!=)", code)
    return bool(is_bound) or not sys.stdlib_module_names.isdisjoint(imported_from)


def _are_scripts(blocks: Sequence[str]) -> list[bool]:
    """Tells of each block whether it reads standard input and prints, itself or through the functions that it uses."""
    functions: dict[str, set[str]] = {}
    found = []
    for block in blocks:
        if not (body := statements(block)):  # a broken attempt still replaces the one before it
            found.append(bool(re.search(r"\binput\(|\bsys\.stdin\b|\bopen\(0", block)))
            continue
        functions |= {each.name: set(_words(each)) for each in body if isinstance(each, DEFINITIONS)}
        used = {word for each in body if not isinstance(each, DEFINITIONS) for word in _words(each)}
        pending = list(used)
        while pending:
            pending += (new := functions.get(pending.pop(), set()) - used)
            used |= new
        found.append(bool(used & _READS and used & _PRINTS and not used & _FAKES_INPUT))
    return found


def _words(statement: ast.stmt) -> Iterator[str]:
    """Yields the names and attributes that a statement reads, and a word for each other way to use standard input."""
    for node in ast.walk(statement):
        match node:
            case ast.Assign([ast.Attribute(_, "stdin")], value) if not _READS & set(_words(ast.Expr(value))):
                yield "sys.stdin"
            case ast.Name(word, ast.Load()) | ast.Attribute(_, word, ast.Load()):
                yield word
            case ast.Call(ast.Name("open") | ast.Attribute(_, "open" | "read" | "fdopen"), [ast.Constant(0), *_]):
                yield "stdin"
            case ast.Constant("/dev/stdin" | "builtins.input" | "sys.stdin" as word):
                yield word


def assemble(helpers: str, code: str, stub: str, entry_point: str) -> list[str]:
    """Returns the sources to run in turn. With a stub, the code is either a whole function or the stub's body."""
    plain = textwrap.dedent(code) if _is_indented(code) else code
    if not stub:
        return [helpers, plain]
    if defines(plain, entry_point):
        return [stub, helpers, plain]
    continues_stub = _is_indented(code) and statements(stub + code)
    return [helpers, stub + (code if continues_stub else textwrap.indent(plain, "    "))]
