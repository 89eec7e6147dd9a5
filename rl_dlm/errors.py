"""The errors that a user can mend, and the helpers that word their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from rl_dlm.secrets import hide

RESUME = "--resume (in Python, resume_from_checkpoint=True)"
RESUME_FROM = "--resume-from RUN/checkpoint-N (in Python, that path as resume_from_checkpoint)"


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""

    def __init__(self, message: str = "") -> None:
        super().__init__(hide(message))


class RewardError(UserError):
    """A reward cannot grade."""


class Interrupted(BaseException):
    """A signal ended a run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence, with a space before it, that names the closest choice or else all of them."""
    choices = list(choices)
    close = get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else f" The choices are: {', '.join(choices) or 'none'}."


def excerpt(value: object, limit: int = 160) -> str:
    """Formats a value on one line, with control characters escaped and the middle cut out if it is long."""
    text = hide(repr(value))
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Spells out control characters other than newline and tab, so that a text cannot act on the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def one_line(label: str) -> str:
    """Spells out each character that a table or a figure cannot show. SVG forbids most of them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in label)
