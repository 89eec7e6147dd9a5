"""`rl-dlm eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rl_dlm.cli.common import (
    AsJson,
    Overrides,
    Processes,
    RecipeName,
    hand_over_to_workers,
    print_json,
    print_table,
    quiet_stdout,
    values_of,
)
from rl_dlm.distributed.launch import is_first_process
from rl_dlm.errors import UserError, one_line, printable

_NOT_SHOWN = ("n", "samples", "value", "pass@1")
_SWEEP_COLUMNS = {"accuracy", "reward", "passes", "tokens_per_pass", "seconds"}
_SWEEP_COLUMNS |= {"perplexity", "words", "distinct_2", "copying"}


def _label(report: dict[str, Any]) -> str:
    """Names a model by its role, or one of several trained ones by its own name."""
    return report["role"] if report["role"] in ("base", "trained") else report["model"]


def _print_table(reports: list[dict[str, Any]], title: str = "") -> None:
    from rl_dlm.evaluation.intervals import describe

    last = reports[-1]
    figures = [name for name, value in last.items() if isinstance(value, int | float) and name not in _NOT_SHOWN]
    names = [name for name in figures if not name.endswith(("_low", "_high", "_change"))]
    if "swept" in last:
        names = [name for name in names if name in _SWEEP_COLUMNS]
        rows = ([_label(row), str(row["value"]), *(describe(row, name, ".3f") for name in names)] for row in reports)
        print_table([title or "model", last["swept"], *names], rows)
    else:
        columns = [(reports[0], "base", "", ".3f")]
        for row in reports[1:]:
            columns += [(row, _label(row), "", ".3f"), (row, "change", "_change", "+.3f")]
        rows = ([name, *(describe(row, name + suffix, form) for row, _, suffix, form in columns)] for name in names)
        print_table([title, *(printable(label) for _, label, *_ in columns)], rows)


def _print(reports: list[dict[str, Any]]) -> None:
    _print_table(reports)
    last = reports[-1]
    for task, figures in last.get("by_task", {}).items():
        labels = ({key: row[key] for key in row.keys() & {"role", "model", "swept", "value"}} for row in reports)
        own = [label | row["by_task"].get(task, {}) for label, row in zip(labels, reports, strict=True)]
        _print_table(own, f"{one_line(task)} ({figures['n']:,} prompts)")
    where = f" The generations are in {Path(last['generations']).parent}" if last["generations"] else ""
    print(f"Means [95% intervals] over {last['n']:,} prompts.{where}")


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    trained: Annotated[
        list[str] | None,
        typer.Option(
            help="A model or adapter to evaluate beside the recipe's, with paired intervals. Can be repeated."
        ),
    ] = None,
    sweep: Annotated[str | None, typer.Option(help="A sampling key and its values: threshold=0.5,0.7,0.9.")] = None,
    output_dir: Annotated[Path | None, typer.Option(help="For the generations. Default: OUTPUT_DIR/eval.")] = None,
    processes: Processes = 1,
    as_json: AsJson = False,
) -> None:
    """Evaluate on the recipe's held-out rows."""
    from rl_dlm.recipe.load import load_recipe_to_evaluate

    loaded = load_recipe_to_evaluate(recipe, overrides or ())
    swept = None if sweep is None else values_of(sweep, "--sweep", "threshold=0.5,0.7,0.9")
    if swept and not loaded.rewards and "perplexity" not in loaded.eval.measures:
        raise UserError("--sweep plots quality against cost. List one of `rewards`, or perplexity in eval.measures.")
    folder = output_dir or Path(loaded.training.output_dir).expanduser() / "eval"
    hand_over_to_workers(processes)
    with quiet_stdout():
        from rl_dlm.distributed import ranks
        from rl_dlm.evaluation.evaluate import evaluate

        reports = evaluate(loaded, folder, trained or (), swept)
        ranks.leave()
    if not is_first_process():
        return
    (print_json if as_json else _print)(reports)
    for reason in (row["not_saved"] for row in reports if "not_saved" in row):
        raise UserError(f"{reason} The figures are whole. Free some space, or choose another --output-dir.")
    if swept:
        from rl_dlm.analysis.plots import plot_sweep

        labels = dict.fromkeys(map(_label, reports))
        plot_sweep({label: [row for row in reports if _label(row) == label] for label in labels}, folder / "sweep.png")
        typer.echo(f"Wrote {folder / 'sweep.png'}", err=True)
