"""Decides whether a checkpoint can go on in another folder, under other settings. It changes nothing itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.runs.changes import MAY_CHANGE, Changes, changed_keys, describe
from rl_dlm.runs.folder import RunFolder, is_checkpoint, step_of
from rl_dlm.runs.layout import FINAL, RECIPE, is_from_script, is_rl

# These decide which weights there are, or the form of the optimiser's state.
_FIXED = re.compile(
    r"model\.(?!base|device).*|lora\.(?!dropout).*|training\.(deepspeed|offload_optimizer|extra\.optim.*)"
)
_FIXED_IF_SUPERVISED = re.compile(r"objective\..*")  # a method's keys shape its extra weights
_FIXED_IF_TINY = re.compile(r"data\.(?!task_).*|training\.seed")  # it is made from the rows and the seed
_OF_BATCHES = re.compile(
    r"(rewards|sampling|estimator|objective)\..*|training\.(seed|prompts_per_step|batches_ahead)"
    r"|data\.(?!held_out_rows|(mix\.\d+\.)?(max_)?eval).*"
)
_OF_EVALUATION = re.compile(r"(rewards|sampling)\..*|eval\.sampl.*|data\.(held_out_rows|prompts|chat.*)")
_ONLY_PACE = re.compile(rf"(?!eval\.sampl(es|ing\.(?!batch_size))|data\.)({MAY_CHANGE.pattern})")
_FINGERPRINTS = {"train": "data.training_rows", "eval": "data.held_out_rows", "prompts": "data.prompts"}


def _touch(changes: Changes, keys: re.Pattern[str]) -> bool:
    return any(keys.fullmatch(key) and not _ONLY_PACE.fullmatch(key) for key in changes)


def changes_batches(changes: Changes) -> bool:
    """Tells whether a run with these changes would make other batches than those that a checkpoint holds."""
    return _touch(changes, _OF_BATCHES)


def changes_evaluation(changes: Changes) -> bool:
    return _touch(changes, _OF_EVALUATION)


@dataclass(frozen=True)
class Fork:
    """Describes how a run continues another run's checkpoint."""

    checkpoint: Path
    changes: Changes
    before: Mapping[str, Any]
    """The recipe of the run that it continues."""

    @property
    def parent(self) -> RunFolder:
        return RunFolder(self.checkpoint.parent)

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The content of forks.json: the forks that led to the checkpoint, and then this one."""
        own = {"run": str(self.parent.path), "step": step_of(self.checkpoint), "changes": self.changes}
        return [*self.parent.read_forks(), own]


def checkpoint_at(path: str | Path) -> Path:
    """Returns the checkpoint that a user has named, perhaps through the link to the best one."""
    checkpoint = Path(path).expanduser().resolve()
    if not (is_checkpoint(checkpoint) and checkpoint.is_dir()):
        run = checkpoint.parent if checkpoint.name == FINAL or not checkpoint.exists() else checkpoint
        found = ", ".join(each.name for each in RunFolder(run).checkpoints()[-10:])
        advice = f"The newest in {run} are: {found}." if found else "Name a folder such as RUN/checkpoint-100."
        raise UserError(f"{path} is no checkpoint to resume from. {advice}")
    if RunFolder(checkpoint.parent).stored_recipe() is None:
        raise UserError(f"{checkpoint.parent} has no run's {RECIPE}. Name a checkpoint that lies in its run folder.")
    return checkpoint


def source_of(folder: RunFolder) -> Path | None:
    """Returns the checkpoint that the folder's run was forked from, if it was."""
    return RunFolder(forks[-1]["run"]).checkpoint(forks[-1]["step"]) if (forks := folder.read_forks()) else None


def checkpoint_to_fork(folder: RunFolder, resume_from: Path | None, resume: bool) -> Path | None:
    """Returns the other run's checkpoint that this start loads. A fork that has its own resumes from that."""
    if resume_from and resume_from.parent == folder.path.resolve():
        raise UserError(
            f"A run that resumes from {resume_from} needs another training.output_dir, since this one stays as it is."
        )
    if not (resume and folder.own_files()):
        return resume_from
    source, has_result = source_of(folder), folder.checkpoints() or folder.is_finished
    if resume_from and resume_from != source and has_result:
        raise UserError(
            f"The run in {folder.path} did not start from {resume_from}. Choose another training.output_dir."
        )
    return None if has_result else resume_from or (source and checkpoint_at(source))


def _changed_contents(before: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """Compares the fingerprints of the rows and the models."""
    keys = {("data", kind): key for kind, key in _FINGERPRINTS.items()}
    keys |= {("models", key): key for key in before.get("models", {}) if key.startswith("rewards.")}
    pairs = {key: [each.get(kind, {}).get(name) for each in (before, now)] for (kind, name), key in keys.items()}
    return {key: (old, new) for key, (old, new) in pairs.items() if old and new and old != new}


def _is_left_open(key: str, values: tuple[Any, Any], recipes: tuple[Mapping[str, Any], ...]) -> bool:
    """Tells whether one recipe spells out what the other leaves to a default, as a script's does."""
    if key == "lora.alpha":
        return len({each["lora"] and (each["lora"]["alpha"] or each["lora"]["r"]) for each in recipes}) == 1
    is_of_two_fronts = len(set(map(is_from_script, recipes))) == 2
    return is_of_two_fronts and key.startswith(("model.", "lora.target")) and any(v in (None, "auto") for v in values)


def plan_fork(checkpoint: Path, recipe: Mapping[str, Any], inputs: Mapping[str, Any]) -> Fork:
    """Lists what a fork changes, and refuses by name what its checkpoint cannot carry over."""
    parent, step = RunFolder(checkpoint.parent), step_of(checkpoint)
    before, known = parent.read_recipe() or {}, parent.read_inputs()
    if (forks := parent.read_forks()) and step < forks[-1]["step"]:
        raise UserError(f"{checkpoint} is a copy from the run {forks[-1]['run']}. Resume from the one there.")
    if is_rl(recipe) != is_rl(before):
        raise UserError(
            f"{checkpoint} is of `rl-dlm {'train' if is_rl(before) else 'sft'}`, and cannot go on under the other "
            "command. To start from its weights alone, give it as model.name."
        )
    changes = changed_keys(before, recipe, known) | _changed_contents(known, inputs)
    changes = {key: values for key, values in changes.items() if not _is_left_open(key, values, (before, recipe))}
    changes.pop("training.output_dir", None)
    fixed = [_FIXED, *([] if is_rl(recipe) else [_FIXED_IF_SUPERVISED])]
    fixed += [_FIXED_IF_TINY] if recipe["model"]["name"] == "tiny" else []
    if refused := {key: values for key, values in changes.items() if any(each.fullmatch(key) for each in fixed)}:
        raise UserError(
            f"The weights and the optimiser of {checkpoint} cannot carry over to {'; '.join(describe(refused))}. "
            "Restore these keys, or start from its weights alone, with the checkpoint as model.name."
        )
    if step >= (max_steps := recipe["training"]["max_steps"]):
        raise UserError(f"{checkpoint} leaves no step before training.max_steps ({max_steps}). Raise that.")
    return Fork(checkpoint, changes, before)
