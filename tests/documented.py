"""The examples of docs/extending.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def write_examples(folder):
    """Saves the page's functions as mine.py."""
    (folder / "mine.py").write_text("\n\n".join(code for code in blocks("python") if code.startswith("def ")))
    return folder / "mine.py"
