"""Runs a recipe: reads its data, builds its algorithm, and trains."""

from pathlib import Path
from typing import Any

from rl_dlm.data.load import load_rows
from rl_dlm.distributed.launch import is_first_process
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb, resolve
from rl_dlm.runs import guard
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.forks import real_path


def stored_recipe(folder: RunFolder, resume: bool, resume_from: Path | None) -> dict[str, Any] | None:
    """Returns the recipe of the run that this start continues, if there is one."""
    own = folder.read_recipe() if resume else None
    return own or (RunFolder(real_path(resume_from).parent).read_recipe() if resume_from else None)


def resolve_in_folder(recipe: Recipe, verb: Verb, resume: bool = False, resume_from: Path | None = None) -> Recipe:
    """Returns the recipe as `verb` runs it, with the defaults of the run that it continues."""
    return resolve(recipe, verb, stored_recipe(RunFolder(recipe.training.output_dir), resume, resume_from))


def check_folder(recipe: Recipe, resume: bool, overwrite: bool, resume_from: Path | None = None) -> None:
    """Refuses an output folder or a fork that the recipe alone shows to be wrong, and changes nothing."""
    record = guard.RunRecord(recipe.resolved(), resume_from=resume_from)
    guard.check(RunFolder(recipe.training.output_dir), record, resume, overwrite)


def run(
    recipe: Recipe, verb: Verb, resume: bool = False, overwrite: bool = False, resume_from: Path | None = None
) -> Path:
    """Returns the run folder. The recipe, the folder and the data are checked before torch is imported."""
    recipe = resolve_in_folder(recipe, verb, resume, resume_from)
    folder = RunFolder(recipe.training.output_dir)
    if is_first_process():
        check_folder(recipe, resume, overwrite, resume_from)
    recipe.training.export_hub_token()
    train, held_out = load_rows(recipe.data, "train"), load_rows(recipe.data, "eval")

    from rl_dlm.distributed import ranks
    from rl_dlm.training.build import build_algorithm
    from rl_dlm.training.record import check_start, run_record
    from rl_dlm.training.runtime import Runtime
    from rl_dlm.training.setup import UNNAMED, Rows
    from rl_dlm.training.trainer import Trainer

    rows, checked = Rows(train, {UNNAMED: held_out}), None
    if is_first_process() and (resume_from or folder.own_files()):  # a new run waits, as this may download the model
        check_start(folder, checked := run_record(recipe, rows, resume_from), resume, overwrite)
    algorithm = build_algorithm(recipe, verb, rows, Runtime(recipe.model))
    record = ranks.on_first_rank(lambda: checked or run_record(recipe, rows))
    Trainer(algorithm, record, folder=folder).train(resume, overwrite=overwrite)
    return folder.path
