"""Decides whether a run may take a folder, and so what may be deleted or replaced. It changes nothing itself."""

import fcntl
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl_dlm.errors import UserError
from rl_dlm.runs.changes import allowed_changes, describe
from rl_dlm.runs.folder import RunFolder, step_of
from rl_dlm.runs.forks import REPLACEABLE, Fork, checkpoint_to_fork, plan_fork
from rl_dlm.runs.layout import BEST, FINAL, INPUTS, MARKER, is_from_script
from rl_dlm.runs.paths import input_paths
from rl_dlm.runs.provenance import LOADED_MODEL, OTHER_WEIGHTS, changed_inputs


class RunRecord(NamedTuple):
    """Says how a run was started. The folder keeps it, and a resume is checked against it."""

    recipe: Mapping[str, Any]
    inputs: Mapping[str, Any] = {}
    """The fingerprints of its models, rows, files and packages, as far as they are known yet."""
    eval_rows: Sequence[Mapping[str, Any]] = ()
    """The held-out rows, if a script passed them and no file holds them."""
    model_folders: Sequence[Path] = ()
    """Where the starting model's weights lie, which for an adapter is more than the recipe says."""
    resume_from: Path | None = None
    """The checkpoint of another run that it continues."""


def _require_unread(doomed: Iterable[Path], record: RunRecord) -> None:
    """Refuses to delete what the run starts from, by whatever link it is named. A link's target is not deleted."""
    targets = {path.parent.resolve() / path.name for path in doomed}
    for path in (*record.model_folders, *input_paths(record.recipe)):
        if targets.intersection(each for name in (path, path.resolve()) for each in (name, *name.parents)):
            kind = "the starting model" if str(path) == record.recipe["model"]["name"] else "an input of the run"
            raise UserError(f"Overwriting would delete {kind}, {path}. Choose another training.output_dir.")


def require_replaceable(target: Path, folder: RunFolder, record: RunRecord, is_its_run: bool) -> None:
    """Refuses to save a model over the starting model, or over a result of any run but the one that saves."""
    if (target := target.resolve()) in {path.resolve() for path in record.model_folders}:
        raise UserError(f"Saving to {target} would replace the starting model. Choose another folder.")
    owner = RunFolder(target.parent)
    is_own = is_its_run and owner.path == folder.path.resolve()
    if (owner.path / MARKER).exists() and target in owner.own_files() and not is_own:
        raise UserError(f"Saving to {target} would replace the result of an earlier run. Choose another folder.")


def _require_writable(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Set training.output_dir to a folder.")
    # Unlike Path's, this one does not raise inside a folder that cannot be read.
    nearest = next(filter(os.path.exists, (path, *path.parents)))
    if not os.access(nearest, os.W_OK) or not nearest.is_dir():
        cause = f"{nearest} is {'read-only' if nearest.is_dir() else 'a file'}"
        raise UserError(f"Cannot write to {path}: {cause}. Set another training.output_dir.")


def _require_idle(path: Path) -> None:
    with (path / MARKER).open() as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {path}. Stop it first.") from None


class Start(NamedTuple):
    """Describes a start that the guard allows."""

    changes: list[str]
    """What differs from the run that it continues."""
    fork: Fork | None = None


def check(folder: RunFolder, record: RunRecord, resume: bool, overwrite: bool) -> Start:
    """Refuses what would lose or mix up a run, or what a checkpoint cannot carry over."""
    if resume and overwrite:
        raise UserError("A run cannot both resume and overwrite. Choose one.")
    forked = checkpoint_to_fork(folder, record.resume_from, resume)
    changes = _check_folder(folder, record, resume, overwrite)
    if forked is None:
        return Start(changes)
    fork = plan_fork(forked, record.recipe, record.inputs)
    before = _binding(fork.parent.read_inputs(), record, has_result=True)
    models = {key: value for key, value in before.get("models", {}).items() if not key.startswith(REPLACEABLE)}
    others = changed_inputs(
        {**before, "models": models, "data": {}, "files": {}}, record.inputs, record.recipe["training"]
    )
    return Start([*(f"a changed key, {line}" for line in describe(fork.changes)), *others], fork)


def _check_folder(folder: RunFolder, record: RunRecord, resume: bool, overwrite: bool) -> list[str]:
    _require_writable(folder.path)
    if not (used := folder.own_files()):
        return []
    if not (folder.path / MARKER).exists():
        raise UserError(f"{folder.path} holds {used[0].name}, but no run. Choose another training.output_dir.")
    if not resume and not overwrite:
        raise UserError(
            f"{folder.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
            "or choose another training.output_dir. In Python, train() takes resume_from_checkpoint and overwrite."
        )
    _require_idle(folder.path)
    if overwrite:
        _require_unread(used, record)
        return []
    return _check_resume(folder, record)


def _check_resume(folder: RunFolder, record: RunRecord) -> list[str]:
    training, before = record.recipe["training"], folder.read_inputs()
    if not before and (folder.path / INPUTS).exists():
        raise UserError(f"{folder.path / INPUTS} is damaged. Remove it, to resume with the model and data unchecked.")
    changes = allowed_changes(stored, record.recipe, before, folder.path) if (stored := folder.read_recipe()) else []
    if (folder.path / BEST).exists() and not training["metric_for_best_model"]:
        raise UserError(
            f"{folder.path} keeps a best checkpoint, which could be deleted without training.metric_for_best_model. "
            f"Set that again, or remove the link {BEST}."
        )
    newest = next(reversed(folder.checkpoints()), None)
    if newest and step_of(newest) > training["max_steps"]:
        raise UserError(f"{newest} is past training.max_steps ({training['max_steps']}). Raise it.")
    if folder.outlives_checkpoints and not (folder.is_finished and folder.final_step() == training["max_steps"]):
        raise UserError(
            f"{folder.path} finished at step {folder.final_step()} and has no checkpoint that late, so a resume would "
            f"replace its model and logs. Start a new run with model.name={folder.path / FINAL}, or move {FINAL} away "
            f"to repeat this one from {newest.name if newest else 'the start'}."
        )
    return changes + changed_inputs(
        _binding(before, record, newest is not None or folder.is_finished), record.inputs, training
    )


def _binding(before: Mapping[str, Any], record: RunRecord, has_result: bool) -> Mapping[str, Any]:
    """Returns those of a run's earlier inputs that a resume must keep."""
    models, starts = before.get("models", {}), {"model.name", LOADED_MODEL}
    if not has_result:  # it starts again, so only weights that a script has trained since could mislead
        return {"models": {key: models[key] for key in models.keys() & {LOADED_MODEL}}}
    if is_from_script(record.recipe) and not (record.recipe["lora"] or record.recipe["objective"]["kl_weight"]):
        # The checkpoint holds all weights that the run needs.
        return {**before, "models": {key: models[key] for key in models.keys() - starts}}
    known, given = starts & models.keys(), starts & record.inputs.get("models", {}).keys()
    if known and given and known.isdisjoint(given):  # one is a folder's weights, and the other weights that none holds
        raise UserError(OTHER_WEIGHTS.format(given.pop()))
    return before
