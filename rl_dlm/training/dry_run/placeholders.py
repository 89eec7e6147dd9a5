"""Stands in for the rows of a dry run that cannot read the data, or has no tokenizer to measure it with."""

from contextlib import suppress
from typing import Any

import numpy as np

from rl_dlm.data.config import DrawingConfig, SourceConfig
from rl_dlm.data.tasks.table import WITHOUT_ROWS
from rl_dlm.models.config import TINY
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.training.dry_run.weightless import Unavailable, Weightless
from rl_dlm.training.setup import UNNAMED, Rows

# The size of a test set that could not be read.
HELD_OUT_GUESS = 1000


def placeholder_recipe(recipe: Recipe) -> Recipe:
    """Returns the recipe with a reward that needs no columns, and with completions that fill their canvas."""
    evaluation = {key: value for key, value in recipe.eval.sampling.items() if key != "stop"}
    changes: dict[str, Any] = {
        "data": recipe.data.model_copy(update=dict.fromkeys(DrawingConfig.model_fields)),
        "rewards": [RewardConfig(name="format")] if recipe.rewards or recipe.turns else [],
        "eval": recipe.eval.model_copy(update={"stop_at_accuracy": None, "sampling": evaluation}),
    }
    if recipe.turns:  # only its limits count, and tools would need the chat template
        changes["turns"] = recipe.turns.model_copy(update={"respond": "calculator", "tools": [], "environment": None})
    is_rl = isinstance(recipe.objective, ObjectiveConfig)
    if is_rl:  # the placeholder's reward has no verdicts
        changes["objective"] = recipe.rl.model_copy(update={"correct_only": None})
    stops = is_rl and bool(recipe.sampling.stop_at_eos or recipe.sampling.stop)  # a stop text needs the tokenizer
    changes["sampling"] = recipe.sampling.model_copy(update={"stop_at_eos": stops, "stop": None})
    return recipe.model_copy(update=changes)


def placeholder_rows(recipe: Recipe, rows: Rows | None, model: Weightless) -> Rows:
    """Makes rows whose prompts are ids, and as long as the recipe and the model's positions allow."""
    if model.name == TINY:
        raise Unavailable("The tiny model is made from the training rows.")
    has_prompts = any(source.build_task().has_prompt for source in recipe.data.sources)
    length = recipe.data.max_prompt_tokens if has_prompts else 1
    with suppress(Unavailable):  # it is raised again once the checks that need no model have run
        shapes = model.load()
        room = shapes.backbone.config.max_position_embeddings - max(each.max_new_tokens for each in recipe.samplings)
        length = max(1, min(length, room - (shapes.spec.block_size or 0)))
    held_out = len(rows.held_out) if rows else sum(map(_held_out_guess, recipe.data.sources))
    train, rng = recipe.training.prompts_per_step, np.random.default_rng(0)
    replies = dict.fromkeys(("completion", "chosen", "rejected"), "")
    made = [{"prompt": ids, **replies} for ids in rng.integers(10, size=(train + held_out, length)).tolist()]
    return Rows(made[:train], {UNNAMED: made[train:]})


def _held_out_guess(source: SourceConfig) -> int:
    if source.max_eval_rows is not None:
        return source.max_eval_rows
    if source.evaluates_on == "validation" and source.holdout:
        return source.holdout
    return HELD_OUT_GUESS if source.eval or source.task not in WITHOUT_ROWS else 0
