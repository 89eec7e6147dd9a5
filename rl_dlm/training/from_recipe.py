"""Runs a recipe: reads its data, builds its algorithm, and trains."""

import os
from pathlib import Path

from rl_dlm.data.load import load_rows
from rl_dlm.distributed.launch import is_first_process
from rl_dlm.errors import UserError
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb, resolve
from rl_dlm.runs.folder import RunFolder


def resolve_in_folder(recipe: Recipe, verb: Verb, resume: bool = False) -> Recipe:
    """Returns the recipe as `verb` runs it, with the defaults of the run that it resumes."""
    return resolve(recipe, verb, RunFolder(recipe.training.output_dir).read_recipe() if resume else None)


def check_folder(recipe: Recipe, resume: bool, overwrite: bool) -> None:
    """Refuses an output folder that the run may not or cannot write, and changes nothing."""
    folder = RunFolder(recipe.training.output_dir)
    # Unlike Path's, this one does not raise inside a folder that cannot be read.
    nearest = next(filter(os.path.exists, (folder.path, *folder.path.parents)))
    if not os.access(nearest, os.W_OK) or (nearest != folder.path and not nearest.is_dir()):
        cause = f"{nearest} is {'read-only' if nearest.is_dir() else 'a file'}"
        raise UserError(f"Cannot write to {folder.path}: {cause}. Set another training.output_dir.")
    folder.check(recipe.resolved(), resume, overwrite)


def run(recipe: Recipe, verb: Verb, resume: bool = False, overwrite: bool = False) -> Path:
    """Returns the run folder. The recipe, the folder and the data are checked before torch is imported."""
    recipe = resolve_in_folder(recipe, verb, resume)
    if is_first_process():
        check_folder(recipe, resume, overwrite)
    train, held_out = load_rows(recipe.data, "train"), load_rows(recipe.data, "eval")

    from rl_dlm.training.build import build_algorithm, run_record
    from rl_dlm.training.runtime import Runtime
    from rl_dlm.training.setup import UNNAMED, Rows
    from rl_dlm.training.trainer import Trainer

    rows = Rows(train, {UNNAMED: held_out})
    algorithm = build_algorithm(recipe, verb, rows, Runtime(recipe.model))
    Trainer(algorithm, run_record(recipe, rows)).train(resume, overwrite=overwrite)
    return RunFolder(recipe.training.output_dir).path
