"""Arguments and output that several commands share."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from rl_dlm.logs import json_line
from rl_dlm.terminal import printable

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.")]
RecipeOrModel = Annotated[str, typer.Argument(metavar="RECIPE_OR_MODEL", help="A recipe, a model folder or a hub id.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as training.max_steps=10.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines, and nothing else.")]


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
