"""Runs a recipe: reads its data, builds its algorithm, and trains."""

from pathlib import Path

from rl_dlm.data.load import load_rows
from rl_dlm.distributed.launch import is_first_process
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb, resolve
from rl_dlm.runs import guard
from rl_dlm.runs.folder import RunFolder


def resolve_in_folder(recipe: Recipe, verb: Verb, resume: bool = False) -> Recipe:
    """Returns the recipe as `verb` runs it, with the defaults of the run that it resumes."""
    return resolve(recipe, verb, RunFolder(recipe.training.output_dir).read_recipe() if resume else None)


def check_folder(recipe: Recipe, resume: bool, overwrite: bool) -> None:
    """Refuses an output folder that the recipe alone shows to be wrong, and changes nothing."""
    guard.check(RunFolder(recipe.training.output_dir), guard.RunRecord(recipe.resolved()), resume, overwrite)


def run(recipe: Recipe, verb: Verb, resume: bool = False, overwrite: bool = False) -> Path:
    """Returns the run folder. The recipe, the folder and the data are checked before torch is imported."""
    recipe = resolve_in_folder(recipe, verb, resume)
    folder = RunFolder(recipe.training.output_dir)
    if is_first_process():
        check_folder(recipe, resume, overwrite)
    recipe.training.export_hub_token()
    train, held_out = load_rows(recipe.data, "train"), load_rows(recipe.data, "eval")

    from rl_dlm.distributed import ranks
    from rl_dlm.training.build import build_algorithm
    from rl_dlm.training.record import check_start, run_record
    from rl_dlm.training.runtime import Runtime
    from rl_dlm.training.setup import UNNAMED, Rows
    from rl_dlm.training.trainer import Trainer

    rows, checked = Rows(train, {UNNAMED: held_out}), None
    if is_first_process() and folder.own_files():  # for a new run this waits, since it may download the model
        check_start(folder, checked := run_record(recipe, rows), resume, overwrite)
    algorithm = build_algorithm(recipe, verb, rows, Runtime(recipe.model))
    record = ranks.on_first_rank(lambda: checked or run_record(recipe, rows))
    Trainer(algorithm, record, folder=folder).train(resume, overwrite=overwrite)
    return folder.path
