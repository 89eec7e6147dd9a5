"""`rl-dlm eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rl_dlm.cli.common import AsJson, Overrides, RecipeName, print_json, print_table, quiet_stdout
from rl_dlm.errors import UserError

_NOT_SHOWN = ("n", "samples", "value", "pass@1")


def _sweep(text: str) -> tuple[str, list[Any]]:
    from rl_dlm.recipe import parse_yaml

    key, _, raw = text.partition("=")
    values = parse_yaml(raw if raw.startswith("[") else f"[{raw}]", "--sweep")
    if not key or not values:
        raise UserError("--sweep takes a key of `sampling` and its values, such as threshold=0.5,0.7,0.9.")
    return key, values


def _print(reports: list[dict[str, Any]]) -> None:
    from rl_dlm.analysis.intervals import describe

    last = reports[-1]
    figures = [name for name, value in last.items() if isinstance(value, int | float) and name not in _NOT_SHOWN]
    names = [name for name in figures if not name.endswith(("_low", "_high", "_change"))]
    if "swept" in last:
        names = [
            name for name in names if name in ("accuracy", "reward", "accuracy_change", "tokens_per_pass", "seconds")
        ]
        rows = ([row["role"], str(row["value"]), *(describe(row, name, ".3f") for name in names)] for row in reports)
        print_table(["model", last["swept"], *names], rows)
    else:
        changes = ["change"] * (len(reports) - 1)
        rows = (
            [
                name,
                *(describe(row, name, ".3f") for row in reports),
                *(describe(last, f"{name}_change", "+.3f") for _ in changes),
            ]
            for name in names
        )
        print_table(["", *(row["role"] for row in reports), *changes], rows)
    print(
        f"Means [95% intervals] over {last['n']:,} prompts. The generations are in {Path(last['generations']).parent}"
    )


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    trained: Annotated[
        str | None, typer.Option(help="A model or adapter to evaluate beside the recipe's, with paired intervals.")
    ] = None,
    sweep: Annotated[str | None, typer.Option(help="A sampling key and its values: threshold=0.5,0.7,0.9.")] = None,
    output_dir: Annotated[Path | None, typer.Option(help="For the generations. Default: OUTPUT_DIR/eval.")] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate on the recipe's held-out rows."""
    from rl_dlm.recipe import load_recipe

    loaded, swept = load_recipe(recipe, overrides or ()), _sweep(sweep) if sweep is not None else None
    if swept and not loaded.rewards:
        raise UserError("--sweep plots a reward against cost. List one under `rewards`.")
    folder = output_dir or Path(loaded.training.output_dir).expanduser() / "eval"
    with quiet_stdout():
        from rl_dlm.analysis.evaluation import evaluate
        from rl_dlm.analysis.plots import plot_sweep

        reports = evaluate(loaded, folder, trained, swept)
        if swept:
            roles = dict.fromkeys(row["role"] for row in reports)
            plot_sweep({role: [row for row in reports if row["role"] == role] for role in roles}, folder / "sweep.png")
            print(f"Wrote {folder / 'sweep.png'}")
    (print_json if as_json else _print)(reports)
