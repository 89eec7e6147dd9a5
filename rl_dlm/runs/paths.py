"""Finds the files that a stored recipe names, also after they have moved with the run."""

import os
import re
from collections.abc import Iterator, Mapping
from os.path import exists  # unlike Path's, it does not raise on a text that only looks like a path
from pathlib import Path
from typing import Any

_PATH = re.compile(r"(/.+?)((?<=\.py):[^:/]+)?")  # a loaded recipe's input paths are absolute


def split_path(value: Any) -> tuple[Path, str] | None:
    """Reads a recipe's value as a path, and the `:function` after it. Returns None if it is no path."""
    if not (isinstance(value, str) and (match := _PATH.fullmatch(value))):
        return None
    return Path(match[1]), match[2] or ""


def input_paths(tree: Any, but_for: str | None = None) -> Iterator[Path]:
    """Lists what a recipe reads: its models, data and functions, and any file that an option names.

    It skips the sections that are named `but_for`.
    """
    if isinstance(tree, Mapping):
        tree = [value for key, value in tree.items() if key not in ("output_dir", but_for)]
    if isinstance(tree, list):
        for value in tree:
            yield from input_paths(value, but_for)
    elif found := split_path(tree):
        yield found[0]


def relocated(tree: Any, before: Path, now: Path) -> Any:
    """Returns the recipe of a run that has moved. An input that is gone is looked for where it would have moved to."""
    if isinstance(tree, dict):
        return {key: relocated(value, before, now) for key, value in tree.items()}
    if isinstance(tree, list):
        return [relocated(value, before, now) for value in tree]
    if (found := split_path(tree)) is None or exists(found[0]):  # noqa: PTH110
        return tree
    moved = os.path.normpath(now / os.path.relpath(found[0], before))
    return moved + found[1] if exists(moved) else tree  # noqa: PTH110
