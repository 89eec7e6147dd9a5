"""Arguments and output that several commands share."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from rl_dlm.distributed import launch
from rl_dlm.errors import UserError, printable
from rl_dlm.logs import json_line

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.")]
RecipeOrModel = Annotated[str, typer.Argument(metavar="RECIPE_OR_MODEL", help="A recipe, a model folder or a hub id.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as training.max_steps=10.")
]
Processes = Annotated[int, typer.Option(min=1, help="Workers to start on this machine, one for each GPU.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines, and nothing else.")]


def hand_over_to_workers(processes: int) -> None:
    """With more than one process, runs this command in each, and exits. In a worker it returns."""
    if processes > 1 and not launch.is_worker():
        if "WORLD_SIZE" in os.environ:
            raise UserError("A launcher has already started this process. Leave out --processes.")
        raise typer.Exit(launch.launch(processes))


def values_of(text: str, flag: str, example: str) -> tuple[str, list[Any]]:
    """Reads KEY=A,B,C, whose values are YAML."""
    from rl_dlm.recipe.tree import parse_yaml

    key, _, raw = text.partition("=")
    values = parse_yaml(f"[{raw}]", flag)
    if not key or not values:
        raise UserError(f"{flag} takes a key and its values, such as {example}.")
    is_bracketed = len(values) == 1 and isinstance(values[0], list) and values[0]
    return key, values[0] if is_bracketed else values


def quiet_stdout() -> AbstractContextManager[Any]:
    """Libraries and users' rewards may print, and standard output is for results."""
    return redirect_stdout(sys.stderr)


def print_json(rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        print(json_line(row), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    # A narrow console would cut figures short.
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)
