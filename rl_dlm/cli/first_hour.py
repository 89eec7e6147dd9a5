"""`rl-dlm first-hour`."""

import os
import textwrap
from typing import Annotated

import typer

from rl_dlm.cli.common import AsJson, Overrides, RecipeName, print_json, quiet_stdout
from rl_dlm.cli.train import Overwrite
from rl_dlm.errors import UserError


def first_hour(
    recipe: RecipeName,
    overrides: Overrides = None,
    published: Annotated[
        float | None, typer.Option(min=0, max=1, help="The model's published accuracy on this task, from 0 to 1.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Evaluate the model, train 50 small steps on one device, and say whether all looks right."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("first-hour runs in one process. Start it without a launcher.")
    with quiet_stdout():
        from rl_dlm.analysis.first_hour import first_hour, short_recipe
        from rl_dlm.distributed import ranks
        from rl_dlm.evaluation.intervals import describe

        verdicts = first_hour(short_recipe(recipe, overrides or ()), published, overwrite)
        ranks.leave()
    if as_json:
        print_json(verdict._asdict() for verdict in verdicts)
    else:
        for each in verdicts:
            figure = describe({"x": each.value, "x_low": each.low, "x_high": each.high}, "x")
            print(f"{each.outcome:<8}{each.check}: {figure}")
            for text in filter(None, (each.meaning, each.advice)):
                print(textwrap.indent(textwrap.fill(text, 100), " " * 8))
        print("Brackets hold 95% intervals. So short a run can show that learning is broken, but seldom a gain.")
    raise typer.Exit(int(any(verdict.outcome == "wrong" for verdict in verdicts)))
