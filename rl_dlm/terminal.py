"""Keeps users' and models' text from acting on the terminal."""

import re


def printable(text: str) -> str:
    """Spells out control characters other than newline and tab."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
