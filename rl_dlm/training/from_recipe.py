"""Runs a recipe: reads its data, builds its trainer, and trains."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rl_dlm.data.load import load_rows
from rl_dlm.data.rows import Row
from rl_dlm.errors import UserError
from rl_dlm.models.config import ModelConfig
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.recipe import Recipe
from rl_dlm.training.migrations import with_stored_defaults
from rl_dlm.training.run_folder import RunFolder

if TYPE_CHECKING:
    from rl_dlm.training.setup import Parts

Verb = Literal["train", "sft"]
Rows = tuple[list[Row], list[Row]]
"""The training rows and the held-out ones."""


def resolve(recipe: Recipe, verb: Verb, resume: bool = False) -> Recipe:
    """Refuses what does not suit the verb, and fills in what it implies, or what the run to resume has stored."""
    if resume:
        recipe = with_stored_defaults(recipe, RunFolder(recipe.training.output_dir).read_recipe())
    if verb == "sft":
        recipe.supervised_config()
        return recipe
    config = recipe.rl_config()
    return recipe.model_copy(update={"objective": config.objective, "estimator": config.estimator})


def check_folder(recipe: Recipe, resume: bool, overwrite: bool) -> None:
    """Refuses an output folder that the run may not or cannot write, and changes nothing."""
    folder = RunFolder(recipe.training.output_dir)
    # Unlike Path's, this one does not raise inside a folder that cannot be read.
    nearest = next(filter(os.path.exists, (folder.path, *folder.path.parents)))
    if not os.access(nearest, os.W_OK) or (nearest != folder.path and not nearest.is_dir()):
        cause = f"{nearest} is {'read-only' if nearest.is_dir() else 'a file'}"
        raise UserError(f"Cannot write to {folder.path}: {cause}. Set another training.output_dir.")
    folder.check(recipe.resolved(), resume, overwrite)


def make_parts(recipe: Recipe, verb: Verb, rows: Rows, model: ModelConfig) -> "Parts":
    """Makes what the recipe's trainer is made of. `model` is the recipe's own, or a dry run's form of it."""
    from rl_dlm.training.evaluator import UNNAMED
    from rl_dlm.training.grpo import rl_parts
    from rl_dlm.training.preference import preference_parts
    from rl_dlm.training.sft import supervised_parts

    if verb == "sft":
        make = preference_parts if isinstance(recipe.objective, VrpoConfig) else supervised_parts
        return make(model, recipe.rewards, recipe.supervised_config(), *rows, recipe.lora)
    return rl_parts(model, recipe.rewards, recipe.rl_config(), rows[0], {UNNAMED: rows[1]}, recipe.lora)


def run(recipe: Recipe, verb: Verb, resume: bool = False, overwrite: bool = False) -> Path:
    """Returns the run folder. The recipe, the folder and the data are checked before torch is imported."""
    recipe = resolve(recipe, verb, resume)
    if os.environ.get("RANK", "0") == "0":
        check_folder(recipe, resume, overwrite)
    rows = load_rows(recipe.data, "train"), load_rows(recipe.data, "eval")
    parts = make_parts(recipe, verb, rows, recipe.model)

    from rl_dlm.training.trainer import DiffusionTrainer

    trainer = DiffusionTrainer(*parts)
    trainer.stored_recipe = recipe.resolved()
    trainer.train(resume, overwrite=overwrite)
    return RunFolder(recipe.training.output_dir).path
