"""`rl-dlm demo`, `train` and `sft`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from rl_dlm.cli.common import AsJson, Overrides, Processes, RecipeName, hand_over_to_workers, print_json, quiet_stdout
from rl_dlm.distributed import launch
from rl_dlm.distributed.launch import is_first_process
from rl_dlm.errors import UserError, printable

Resume = Annotated[bool, typer.Option("--resume", help="Continue from the output folder's newest checkpoint.")]
ResumeFrom = Annotated[
    Path | None,
    typer.Option(metavar="CHECKPOINT", help="Continue another run's checkpoint in a new folder, under these settings."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that the output folder holds.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Run every check, and estimate memory, disk and time.")]
GpuName = Annotated[
    str | None,
    typer.Option(
        help="For --dry-run: the card that the run must fit, by name or GB. Default: this machine's, or H100."
    ),
]


def _run(
    verb: Literal["train", "sft"],
    name: str,
    overrides: list[str] | None,
    resume: bool,
    resume_from: Path | None,
    overwrite: bool,
    processes: int,
    dry_run: bool,
    gpu: str | None,
    as_json: bool,
) -> None:
    from rl_dlm.recipe.load import load_recipe, load_recipe_to_resume
    from rl_dlm.training.from_recipe import resolve_in_folder, run

    if gpu is not None and not dry_run:
        raise UserError("--gpu names the card that --dry-run sizes for. To choose where to train, set model.device.")
    overrides = overrides or []
    recipe, stored = load_recipe_to_resume(name, overrides) if resume else (load_recipe(name, overrides), None)
    if stored and not launch.is_worker() and is_first_process():
        typer.echo(f"Continuing with the run's stored recipe, {printable(str(stored))}, plus the overrides.", err=True)
    resolved = resolve_in_folder(recipe, verb, resume, resume_from)  # a mistake shows before any worker starts
    if dry_run:
        from rl_dlm.training.dry_run.findings import describe, require_fit
        from rl_dlm.training.dry_run.gpus import find_gpu
        from rl_dlm.training.dry_run.report import dry_run_report

        with quiet_stdout():
            report = dry_run_report(
                resolved, verb, processes, resume, overwrite, None if gpu is None else find_gpu(gpu), resume_from
            )
        if as_json:
            print_json([report])
        else:
            print(describe(report))
        require_fit(report)
        return
    hand_over_to_workers(processes)
    with quiet_stdout():
        folder = run(recipe, verb, resume, overwrite, resume_from)
    from rl_dlm.distributed import ranks

    ranks.leave()
    if not is_first_process():
        return
    if as_json:
        print((folder / "metrics.jsonl").read_text(encoding="utf-8"), end="")
    else:
        print(f"The trained model is in {folder / 'final'}")


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    overwrite: Overwrite = False,
    processes: Processes = 1,
    dry_run: DryRun = False,
    gpu: GpuName = None,
    as_json: AsJson = False,
) -> None:
    """Train with RL."""
    _run("train", recipe, overrides, resume, resume_from, overwrite, processes, dry_run, gpu, as_json)


def sft(
    recipe: RecipeName,
    overrides: Overrides = None,
    resume: Resume = False,
    resume_from: ResumeFrom = None,
    overwrite: Overwrite = False,
    processes: Processes = 1,
    dry_run: DryRun = False,
    gpu: GpuName = None,
    as_json: AsJson = False,
) -> None:
    """Train on reference completions. This also turns a causal LM into a diffusion model."""
    _run("sft", recipe, overrides, resume, resume_from, overwrite, processes, dry_run, gpu, as_json)


def demo(
    overrides: Overrides = None,
    output_dir: Annotated[Path, typer.Option(help="Where the demo's files go.")] = Path("runs/demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of both runs.")] = 0,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Warm-start a tiny model on 4x4 Sudoku, then improve it with GRPO. Overrides go to the RL recipe."""
    # Before torch loads. On so small a model threads gain little, and beside another job they wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from rl_dlm.analysis.demo import run_demo

    with quiet_stdout():
        summary = run_demo(output_dir, seed, overwrite, overrides or ())
    if as_json:
        print_json([summary])
        return
    print(
        f"\nHeld-out puzzles solved, of {summary['n']:,}: "
        f"{summary['before']:.1%} before RL, {summary['after']:.1%} after.\n"
        f"Learning curve: {output_dir / 'learning-curve.png'}\n"
        f"Next, compare the estimators on this model:\n  rl-dlm variance {shlex.quote(str(output_dir / 'recipe.yaml'))}"
    )
