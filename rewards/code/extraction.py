"""Extracts the program from a completion. Its code is never renamed or trimmed."""

import re
import textwrap
from collections.abc import Sequence

from ..answers import last_tag, without_special_tokens
from .helpers import helpers_for

_FENCE = re.compile(r"```+[ \t]*([\w+#-]*)[ \t]*$")
_PYTHON = ("", "py", "python", "python3")


def fenced_blocks(text: str) -> list[str]:
    """Returns the Python code blocks of Markdown text. The last may be unclosed."""
    blocks: list[tuple[str, list[str]]] = []
    inside, margin = False, ""
    for line in text.split("\n"):
        before, fence, after = line.partition("```")
        if not inside:
            if fence and (opening := _FENCE.fullmatch(fence + after)):
                inside, margin = True, before if before.isspace() else ""
                blocks.append((opening[1].lower(), []))
        elif fence and len(before) <= len(margin) + 3 and not before.strip():
            inside = False
        elif fence and not after.strip("` ") and before.strip():
            inside = False
            blocks[-1][1].append(before.removeprefix(margin))
        else:
            blocks[-1][1].append(line.removeprefix(margin))
    return ["\n".join(lines) for language, lines in blocks if language in _PYTHON and "".join(lines).strip()]


def defines(code: str, name: str) -> bool:
    name = re.escape(name)
    pattern = rf"^(?:(?:async )?def|class) +{name}\b|^{name} *=|^from [\w.]+ import .*\b{name}\b"
    return re.search(pattern, code, re.MULTILINE) is not None


def find_program(text: str, names: Sequence[str], needs_all: bool) -> tuple[str, str]:
    """Returns the helpers that the program takes from the text's other code blocks, and the program.

    `needs_all` says whether the tests use every one of the `names`, or any one.
    """
    text = without_special_tokens(text).replace("\r\n", "\n")
    blocks = fenced_blocks(text)
    program = _main_block(text, blocks, names)
    own = textwrap.dedent(program)
    return helpers_for(
        own, [each for each in map(textwrap.dedent, blocks) if each != own], names if needs_all else ()
    ), program


def _main_block(text: str, blocks: Sequence[str], names: Sequence[str]) -> str:
    """Returns the last code block that defines a tested name, since a usage example often follows it.

    Failing that, it returns the last block, or the whole text.
    """
    for block in reversed(blocks):
        if any(defines(textwrap.dedent(block), name) for name in names):
            return textwrap.dedent(block)
    head, fence, _ = text.partition("\n```")
    if fence and text.count("```") % 2 and (head.startswith((" ", "\t")) or any(defines(head, name) for name in names)):
        return head  # the prompt opened the fence
    # Sample input and output are often fenced too, with no language.
    code = [block for block in blocks if re.search(r"\w\(|\breturn\b", block)] or blocks
    if code:
        return code[-1]
    tag = last_tag(text)
    return tag.text if tag and re.search(r"(?m)^<answer>", text) else text


def assemble(helpers: str, code: str, stub: str, entry_point: str) -> list[str]:
    """Returns the sources to run in turn. With a stub, the code is either a whole function or the stub's body."""
    if not stub:
        return [helpers, textwrap.dedent(code) if code.lstrip("\n").startswith((" ", "\t")) else code]
    if defines(code, entry_point):
        return [stub, helpers, code]
    indented = code.lstrip("\n").startswith((" ", "\t"))
    return [helpers, stub + (code if indented else textwrap.indent(code, "    "))]
