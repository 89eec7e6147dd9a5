"""`rl-dlm sweep`, and the commands that read run folders: `compare`, `plot` and `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from rl_dlm.cli.common import AsJson, Overrides, Processes, RecipeName, print_json, print_table, quiet_stdout, values_of
from rl_dlm.errors import UserError, printable

Folders = Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold some.")]
Metrics = Annotated[
    list[str] | None, typer.Option("--metric", help="A name in metrics.jsonl, such as eval/reward. Can be repeated.")
]


def _print_comparison(rows: list[dict[str, Any]]) -> None:
    from rl_dlm.analysis.tables import CAPTION, tables

    for header, *cells in tables(rows):
        print_table(header, cells)
    print(CAPTION)


def _write(path: Path, rows: list[dict[str, Any]], arms: dict[str, list[Path]], metrics: Sequence[str]) -> None:
    """Writes the table or the figure that the file's suffix asks for."""
    from rl_dlm.analysis.tables import FORMATS, write_table

    if path.suffix.lower() in FORMATS:
        write_table(rows, path)
    else:
        from rl_dlm.analysis.plots import plot_arms

        plot_arms({label: runs for label, runs in arms.items() if runs}, path, metrics)
    typer.echo(printable(f"Wrote {path}"), err=True)


def _seeds(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) < 2**32 for part in parts):
        raise UserError(f"--seeds takes a list of seeds, such as 0,1,2, and not {text!r}.")
    return list(dict.fromkeys(map(int, parts)))


def sweep(
    recipe: RecipeName,
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None, typer.Option(help="A key and its values: objective.group_size=4,8. Can be repeated.")
    ] = None,
    seeds: Annotated[str, typer.Option(help="The values of training.seed.")] = "0,1,2",
    output_dir: Annotated[Path | None, typer.Option(help="Default: the recipe's OUTPUT_DIR, plus -sweep.")] = None,
    metrics: Metrics = None,
    sft: Annotated[bool, typer.Option("--sft", help="Make each run with `sft`, and not with `train`.")] = False,
    processes: Processes = 1,
    as_json: AsJson = False,
) -> None:
    """Train on every combination of the grid's values and seeds, then compare. The same command resumes it."""
    from rl_dlm.analysis import comparison
    from rl_dlm.analysis.sweep import arms_in, plan, run_all
    from rl_dlm.recipe.load import load_recipe

    axes, overrides = [values_of(text, "--grid", "objective.group_size=4,8") for text in grid or ()], overrides or []
    folder = output_dir or Path(f"{Path(load_recipe(recipe).training.output_dir).expanduser()}-sweep")
    with quiet_stdout():
        runs = plan(recipe, "sft" if sft else "train", overrides, axes, _seeds(seeds), folder)
        failed = run_all("sft" if sft else "train", runs, folder, processes, metrics or ())
    if ended := [run for run in runs if run.folder not in failed]:
        rows = comparison.compare({run.arm: [] for run in runs} | arms_in(ended), metrics or ())
        (print_json if as_json else _print_comparison)(rows)
        for suffix in ("csv", "tex", "png", "pdf"):
            _write(folder / f"sweep.{suffix}", rows, arms_in(ended), metrics or ())
    if failed:
        names = "\n  ".join(map(str, failed))
        raise UserError(f"These runs failed, for the causes above. The same command tries them again.\n  {names}")


def compare(
    folders: Folders,
    metrics: Metrics = None,
    baseline: Annotated[Path | None, typer.Option(help="A run of the arm to compare with. Default: the first.")] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option(help="A .csv or .tex file for the table, or a .pdf, .png or .svg for its plot. Can be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tabulate finished runs. Those that differ only in seed are one arm, and differences are paired by seed."""
    from rl_dlm.analysis import comparison
    from rl_dlm.analysis.runs import arms_of, find_runs

    if unknown := [
        path for path in output or () if path.suffix.lower() not in (".csv", ".tex", ".pdf", ".png", ".svg")
    ]:
        raise UserError(f"--output is {unknown[0]}. Give a name that ends in .csv, .tex, .pdf, .png or .svg.")
    arms = arms_of(find_runs(folders))
    arm_of = {run.resolve(): label for label, runs in arms.items() for run in runs}
    if baseline and baseline.resolve() not in arm_of:
        raise UserError(f"--baseline {baseline} is not one of these runs. Name a run's folder.")
    first = arm_of[baseline.resolve()] if baseline else None
    rows = comparison.compare(ended := comparison.finished(arms), metrics or (), first)
    (print_json if as_json else _print_comparison)(rows)
    for path in output or ():
        _write(path, rows, ended, metrics or ())


def plot(
    runs: Folders,
    output: Annotated[Path, typer.Option(help="A .png, .pdf or .svg file.")] = Path("runs.png"),
    metrics: Metrics = None,
) -> None:
    """Draw one figure that compares runs. Those that differ only in seed share a band."""
    from rl_dlm.analysis.plots import plot_runs
    from rl_dlm.analysis.runs import find_runs

    plot_runs(find_runs(runs), output, metrics or ())
    print(printable(f"Wrote {output}"))


def report(
    run: Annotated[Path, typer.Argument(help="A run folder. The run may still be going.")],
    output: Annotated[Path | None, typer.Option(help="Default: report.html in the run folder.")] = None,
    max_samples: Annotated[int, typer.Option(min=1, help="Of more samples, keep evenly spaced steps.")] = 20_000,
) -> None:
    """Write one self-contained HTML page with a run's curves, recipe and samples."""
    from rl_dlm.analysis.report.page import write_report

    output = output or run / "report.html"
    write_report(run, output, max_samples)
    print(printable(f"Wrote {output}"))
