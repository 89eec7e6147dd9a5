"""Finds the Python code blocks of Markdown, as models write it: with fences that may share a line, or never close."""

import re

# After prose, backticks open a block only at the end of their line, or with the name of the language.
_OPENING = re.compile(
    r"^(?P<margin>[ \t>]*(?:(?:[-*+]|\d{1,3}[.)]) +)?)(?P<fence>`{3,}|~{3,}(?![^\n~]*~))"
    r"|(?<!`)(?P<after_prose>`{3,}+)(?=[ \t]*+[\w+#-]*+[ \t]*$|[ \t]*py)"
    r"|^[ \t]*<answer>(?!\s*(?:```|~~~))",
    re.MULTILINE | re.IGNORECASE,
)
_PYTHON = re.compile(r"[ \t{.]*(?:py(?:thon|py)?[\d.]*(?![\w-])|[\w/-]+\.py\b)", re.IGNORECASE)
_CODE = re.compile(r"(?:def|class|import|from|return) |\w[\w, ]* = |[\w.]+\(")
# Matches strings and comments too, so that a fence inside one is passed over. A fence may still end a comment's line.
_TOKEN = re.compile(
    r"""\\.|(?P<quotes>'''|\"\"\")(?:\\.|[^\\])*?(?P=quotes)|(?P<quote>['"])(?:\\.|[^\\\n])*?(?P=quote)"""
    r"|#[^\n]*?(?=(?:(?<![`~])[`~]{3,}+[ \t]*+)?(?:</\w+>[ \t]*+)?$)|(?P<fence>`{3,}|~{3,}+(?![\w(])|</?answer>)",
    re.MULTILINE | re.DOTALL,
)
_TRANSCRIPT = re.compile(r"\s*(?:>>>|\$ |Traceback )")


def fenced_blocks(text: str) -> list[str]:
    """Returns the blocks that are marked as Python or as nothing, and the `<answer>` tags that hold no fence."""
    blocks, position = [], 0
    while opening := _OPENING.search(text, position):
        start, fence = opening.end(), opening["fence"] or opening["after_prose"]
        end, position = _closing(text, start, fence)
        if not fence and not text.startswith("</answer>", end):
            position = start
            continue
        first, _, rest = text[start:end].partition("\n")
        language = _PYTHON.match(first) if fence else None
        first = first[language.end() if language else 0 :]
        code = _without_margin(rest, re.sub(r"[^\t>]", " ", opening["margin"] or ""))
        if not fence or _CODE.match(first.strip()):  # the code starts on the fence's line
            blocks.append(f"{first.strip()}\n{code}")
        elif language or not first.strip():
            blocks.append(code)
    return [block for block in blocks if block.strip() and not _TRANSCRIPT.match(block)]


def _closing(text: str, start: int, fence: str | None) -> tuple[int, int]:
    """Returns where a block's code ends, and where the search for the next block starts."""
    for token in _TOKEN.finditer(text, start):
        if (found := token["fence"]) and (not fence or found == "</answer>" or found.startswith(fence)):
            if found != "</answer>" and _PYTHON.match(text, token.end()):  # it opens the next block
                return token.start(), max(start, text.rfind("\n", start, token.start()))
            return token.span()
    return len(text), len(text)


def _without_margin(code: str, margin: str) -> str:
    """Takes off the indentation of a list or the marks of a quotation, if every line has them."""
    lines = code.split("\n")
    if not all(line.startswith(margin) or line.strip() in ("", margin.strip()) for line in lines):
        return code
    return "\n".join(line[len(margin) :] for line in lines)
