"""Keeps API keys and passwords out of what a run stores or prints. An environment variable stands for each."""

import os
import re
from collections.abc import Mapping
from typing import Any

REFERENCE = re.compile(r"env:([A-Za-z_]\w*)")
"""An option's value that names the environment variable which holds the real one."""
HIDDEN = "<secret>"

_SECRET_NAME = re.compile(
    r"(?i)((api|access|secret|private|auth|subscription)[_-]?key|(api|access|auth|bearer|hf|hub|refresh)[_-]?token"
    r"|secret|passw(or)?d|passphrase|credentials?|authorization)s?(_?\d+)?$"
)
# `stop_token` and `answer_key` are no secrets, so under such names the value must look random too.
_AMBIGUOUS_NAME = re.compile(r"(?i)(key|token|auth)s?(_?\d+)?$")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Z]|.{20})[A-Za-z\d.+/=-]{8,}|\S*(?=[a-z]*[A-Z\d])[A-Za-z\d]{20}\S*")
_SECRET_VALUE = re.compile(
    r"(?:Bearer |(?=sk-|hf_[a-z\d]*[A-Z][A-Za-z\d]*$))([\w.+/=-]{8,})$|\w+://[^/\s:@]*:([^/\s@]+)@"
    r"|\w+://\S*[?&][\w-]*(?i:key|token|secret|password|sig)=([^&\s]+)"
)
_SHORTEST_HIDDEN = 8  # a placeholder such as EMPTY is also a word

_seen: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    is_named = _SECRET_NAME.search(name) or (_AMBIGUOUS_NAME.search(name) and _LOOKS_RANDOM.fullmatch(value))
    return bool(value and (is_named or _SECRET_VALUE.match(value))) and not REFERENCE.fullmatch(value)


def _parts(value: str) -> list[str]:
    """Returns a secret, and the key inside it if it is a URL or a header, since a message may quote that alone."""
    match = _SECRET_VALUE.match(value)
    return [value, *filter(None, match.groups() if match else ())]


def remember(value: str) -> str:
    """Notes a secret, so that `hide` finds it in any later text."""
    _seen.update(_parts(value))
    return value


def hide(text: str) -> str:
    """Replaces each secret that an option or the environment holds."""
    exported = (_parts(value) for name, value in os.environ.items() if _is_secret(name, value))
    for secret in sorted(_seen.union(*exported), key=len, reverse=True):
        if len(secret) >= _SHORTEST_HIDDEN:
            text = text.replace(secret, HIDDEN)
    return text


def redacted(tree: Any, variables: dict[str, str] | None = None, path: tuple[Any, ...] = ()) -> Any:
    """Copies a recipe with `env:NAME` in place of each secret among its options. `variables` gains their values."""
    if isinstance(tree, Mapping):
        return {key: redacted(value, variables, (*path, key)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [redacted(value, variables, (*path, index)) for index, value in enumerate(tree)]
    names = [part for part in path if isinstance(part, str)]
    # A callable dataclass is stored with its fields, which are its options.
    is_option = {"options", "extra"} & set(names) or {"name", "advantage", "order"} & set(names[:-1])
    if not (isinstance(tree, str) and is_option and any(_is_secret(n, tree) for n in names)):
        return tree
    name = re.sub(r"[^A-Z0-9]", "_", "_".join(map(str, ["rl_dlm", *path])).upper()).replace("_OPTIONS", "", 1)
    if variables is not None:
        variables[name] = tree
    remember(tree)
    return f"env:{name}"


def is_reference_to_secret(key: str, value: Any) -> bool:
    """Tells whether a dotted key's value is an `env:NAME` that stands for a secret, and not for another setting."""
    is_reference = isinstance(value, str) and REFERENCE.fullmatch(value)
    return bool(is_reference and (_SECRET_NAME.search(key) or _AMBIGUOUS_NAME.search(key)))
