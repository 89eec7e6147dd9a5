"""Describes how a run was started: its recipe, and fingerprints of its models, its rows and the user's files."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.identity import content_id
from rl_dlm.models.checkpoints.load import find_files
from rl_dlm.models.checkpoints.source import find_base, is_adapter
from rl_dlm.models.config import SELF, TINY, ModelConfig
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.tree import MODEL_KEYS
from rl_dlm.runs import guard
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.guard import RunRecord
from rl_dlm.runs.layout import SCRIPT
from rl_dlm.runs.paths import input_paths
from rl_dlm.runs.provenance import OTHER_WEIGHTS, of_tokenizer, provenance
from rl_dlm.training.setup import Rows, Setup


def _models(recipe: Recipe) -> Iterator[tuple[str, ModelConfig]]:
    """Lists the models that the updates depend on, each with the dotted key that names it."""
    if recipe.model.name not in (TINY, SCRIPT):
        yield "model.name", recipe.model
    if recipe.teacher and recipe.teacher.name not in (SELF, SCRIPT):
        yield "teacher.name", recipe.teacher
    for key in MODEL_KEYS:
        with suppress(AttributeError):  # it belongs to another objective
            if name := attrgetter(key)(recipe):
                yield key, ModelConfig(name=name)
    for index, reward in enumerate(recipe.rewards):
        if reward.name == "reward_model" and isinstance(name := reward.options["model"], str):
            yield f"rewards.{index}.options.model", ModelConfig(name=name, revision=reward.options.get("revision"))


def run_record(recipe: Recipe, rows: Rows, resume_from: Path | None = None) -> RunRecord:
    """Describes a run as far as it can be without loading a model. It reads all of the models' files."""
    functions = [*(each.name for each in recipe.rewards), *(each.order for each in recipe.samplings)]
    functions += [recipe.estimator.name, *(recipe.turns.functions if recipe.turns else ())]
    if isinstance(recipe.objective, ObjectiveConfig):
        functions += [recipe.objective.name, recipe.objective.advantage]
    stored, models = recipe.resolved(), {}
    for key, config in _models(recipe):
        with suppress(UserError):  # loading it says what is wrong
            models[key] = content_id(config)
    inputs = provenance(rows.train, rows.held_out, functions, input_paths(recipe.training.deepspeed))
    inputs |= {"models": models}
    found = find_files(recipe.model, check_base=False) if "model.name" in models else None
    return RunRecord(stored, inputs, (), (found.named.folder, found.full.folder) if found else (), resume_from)


def with_prompts(record: RunRecord, setup: Setup) -> RunRecord:
    """Adds the fingerprint of how the run's tokenizer encodes its prompts."""
    prompts = of_tokenizer(setup.backend.policy.tokenizer, (example.row for example in setup.train_examples))
    data = record.inputs["data"] | {"prompts": prompts}
    return record._replace(inputs={**record.inputs, "data": data})


def check_start(folder: RunFolder, record: RunRecord, resume: bool, overwrite: bool) -> guard.Start:
    """Refuses a start as the guard does, and also a checkpoint that is damaged or is an adapter of other weights."""
    start = guard.check(folder, record, resume, overwrite)
    if not (start.fork or (resume and folder.checkpoints())):
        return start
    folder.require_whole(forked := start.fork.checkpoint if start.fork else None)
    # Before format 3 a run did not record its model, but each adapter did.
    checkpoint, is_named = forked or folder.checkpoints()[-1], "model.name" in record.inputs["models"]
    if is_named and "models" not in RunFolder(checkpoint.parent).read_inputs() and is_adapter(checkpoint):
        try:
            find_base(checkpoint, str(record.model_folders[-1]))
        except UserError:
            raise UserError(OTHER_WEIGHTS.format("model.name")) from None
    return start
