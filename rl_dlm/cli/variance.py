"""`rl-dlm variance`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from rl_dlm.cli.common import AsJson, Overrides, RecipeName, print_json, print_table, quiet_stdout
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.recipe.tree import parse_yaml
from rl_dlm.section import validated


def variance(
    recipe: RecipeName,
    overrides: Overrides = None,
    estimator: Annotated[
        list[str] | None, typer.Option(help="A name, or an `estimator` section in YAML. Can be repeated.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=3, help="Draws of the masks on the fixed rollouts.")] = 16,
    fresh: Annotated[int, typer.Option(min=0, help="New batches of rollouts, for the total variance; or 0.")] = 8,
    output_dir: Annotated[Path | None, typer.Option(help="For the JSON and figure. Default: OUTPUT_DIR.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare estimators on the recipe's model and one batch of its rollouts."""
    from rl_dlm.recipe.load import load_recipe
    from rl_dlm.recipe.resolve import resolve

    loaded = load_recipe(recipe, overrides or ())
    chosen = [
        validated(EstimatorConfig, parse_yaml(text, "--estimator"), f"--estimator {text}: ") for text in estimator or ()
    ]
    resolve(loaded, "train")
    if fresh in (1, 2):
        raise UserError(f"--fresh is {fresh}, but a variance with an interval needs at least 3 batches. 0 skips it.")
    from rl_dlm.analysis.plots import plot_variance
    from rl_dlm.analysis.variance.lab import best_for_its_cost, run_lab
    from rl_dlm.evaluation.intervals import describe

    with quiet_stdout():
        rows = run_lab(loaded, chosen, repeats, fresh)
    if as_json:
        print_json(rows)
    else:
        figures = ["bias", "variance", "variance_between", "gradient_variance", "total_gradient_variance"]
        figures += ["variance_times_seconds", "cosine"]
        costs = ["views", "positions", "seconds"]
        print_table(
            ["estimator", *(name.replace("_", " ") for name in figures + costs)],
            (
                [row["estimator"] + " *" * (not row["unbiased"])]
                + [describe(row, name) for name in figures]
                + [f"{row[name]:.4g}" for name in costs]
                for row in rows
            ),
        )
        print("Means [95% intervals]. * estimates another quantity than the block ELBO.")
        if best := best_for_its_cost(rows):
            print(f"Least gradient variance for its cost, among the unbiased: {best['estimator']}")
    folder = output_dir or Path(loaded.training.output_dir).expanduser()
    plot_variance(rows, folder / "variance.png")
    (folder / "variance.json").write_text(json.dumps(rows, indent=2) + "\n")
    typer.echo(f"Wrote variance.json and variance.png in {folder}", err=True)
