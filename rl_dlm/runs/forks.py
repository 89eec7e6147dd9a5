"""Decides whether a checkpoint can go on in another folder, under other settings. It changes nothing itself."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.models.config import TINY
from rl_dlm.runs.changes import Changes, changed_keys, describe
from rl_dlm.runs.folder import RunFolder, is_checkpoint, step_of
from rl_dlm.runs.layout import FINAL, RECIPE, is_from_script, is_rl

Tree = Mapping[str, Any]

# These decide which weights there are, or the form of the optimiser's state.
_FIXED = r"model\.(?!base|device).*|lora\.(?!dropout).*|training\.(deepspeed|offload_optimizer|extra\.optim.*)"
_FIXED_IF_SUPERVISED = r"|objective\..*"  # a method's keys shape its extra weights
_FIXED_IF_TINY = r"|data\.(?!task_).*|training\.seed"  # it is made from the rows and the seed

REPLACEABLE = ("rewards.", "teacher.")
"""The starts of the keys that name a model which a fork may replace."""

_ONLY_SPEED = re.compile(
    r"(eval\.)?sampling\.(batch_size|compile|engine|vllm\..*)|(rewards\.\d+|turns)\.(timeout|thread_safe)"
)
_OF_BATCHES = re.compile(
    r"(rewards|files|sampling|turns|estimator|objective)\..*|training\.(seed|prompts_per_step|batches_ahead)"
    r"|data\.(?!held_out_rows|(mix\.\d+\.)?(max_)?eval).*"
)
# A script holds its settings beside its rewards, so an edit may or may not change those. Its batches are kept.
_OF_EVALUATION = re.compile(
    r"(rewards|files|script|sampling|turns|teacher)\..*|eval\.sampl.*|data\.(held_out_rows|prompts|chat.*)"
)
_FINGERPRINTS = {"train": "data.training_rows", "eval": "data.held_out_rows", "prompts": "data.prompts"}


def changes_batches(changes: Changes) -> bool:
    """Tells whether a run with these changes would make other batches than those that a checkpoint holds."""
    return any(_OF_BATCHES.fullmatch(key) and not _ONLY_SPEED.fullmatch(key) for key in changes)


def changes_evaluation(changes: Changes) -> bool:
    """Tells whether the same weights could get another held-out score after these changes."""
    return any(_OF_EVALUATION.fullmatch(key) and not _ONLY_SPEED.fullmatch(key) for key in changes)


@dataclass(frozen=True)
class Fork:
    """Describes how a run continues another run's checkpoint."""

    checkpoint: Path
    changes: Changes

    @property
    def parent(self) -> RunFolder:
        return RunFolder(self.checkpoint.parent)

    def before(self, key: str, now: Any) -> Any:
        """Returns the value that a dotted key had at the checkpoint."""
        return self.changes[key][0] if key in self.changes else now

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The content of forks.json: the forks that led to the checkpoint, and then this one."""
        step = step_of(self.checkpoint)
        earlier = [fork for fork in self.parent.read_forks() if fork["step"] <= step]
        return [*earlier, {"run": str(self.parent.path), "step": step, "changes": self.changes}]


def real_path(path: str | Path) -> Path:
    """Follows a user's path, which may be the link to a best checkpoint."""
    return Path(expanduser(path)).resolve()  # noqa: PTH111 (`Path` raises for an unknown user)


def _require_checkpoint(path: Path) -> None:
    if not (is_checkpoint(path) and path.is_dir()):
        run = path.parent if path.name == FINAL or not path.exists() else path
        found = ", ".join(each.name for each in RunFolder(run).checkpoints()[-10:])
        advice = f"The newest in {run} are: {found}." if found else "Name a folder such as RUN/checkpoint-100."
        raise UserError(f"{path} is no checkpoint to resume from. {advice}")
    if RunFolder(path.parent).stored_recipe() is None:
        raise UserError(f"{path.parent} has no run's {RECIPE}. Name a checkpoint that lies in its run folder.")


def source_of(folder: RunFolder) -> Path | None:
    """Returns the checkpoint that the folder's run was forked from, if it was."""
    return RunFolder(forks[-1]["run"]).checkpoint(forks[-1]["step"]) if (forks := folder.read_forks()) else None


def checkpoint_to_fork(folder: RunFolder, resume_from: str | Path | None, resume: bool) -> Path | None:
    """Returns the other run's checkpoint that this start loads. A fork that has its own resumes from that."""
    named, source = None if resume_from is None else real_path(resume_from), source_of(folder) if resume else None
    if named and named.parent == folder.path.resolve():
        raise UserError(
            f"{named.parent} stays as it is, so a run that resumes from it needs another training.output_dir."
        )
    # A fork's earlier checkpoint is only its copy of the best.
    own = [each for each in folder.checkpoints() if not source or step_of(each) >= step_of(source)]
    if resume and (own or folder.is_finished):
        if named not in (None, source):
            raise UserError(f"The run in {folder.path} did not start from {named}. Choose another training.output_dir.")
        return None
    if checkpoint := named or source:
        _require_checkpoint(checkpoint)
    return checkpoint


def _contents(recipe: Tree, inputs: Tree) -> Iterator[tuple[str, Any]]:
    """Lists the fingerprints of a run's rows, reward models and files, and a script's rewards, as dotted keys."""
    yield from ((key, inputs.get("data", {}).get(kind)) for kind, key in _FINGERPRINTS.items())
    yield from ((key, value) for key, value in inputs.get("models", {}).items() if key.startswith(REPLACEABLE))
    kind = "script" if is_from_script(recipe) else "files"
    yield from ((f"{kind}.{Path(path).name}", digest) for path, digest in inputs.get("files", {}).items())
    for index, reward in enumerate((recipe.get("rewards") or ()) if is_from_script(recipe) else ()):
        yield f"rewards.{index}.name", reward["name"].rpartition(":")[2]
        yield f"rewards.{index}.options", reward["options"]


def _is_spelt_out(key: str, values: tuple[Any, Any], recipes: tuple[Tree, Tree]) -> bool:
    """Tells whether one recipe only spells out what the other leaves to a default, as a script's does."""
    if key == "lora.alpha":
        return len({(lora := each.get("lora")) and (lora["alpha"] or lora["r"]) for each in recipes}) == 1
    is_of_two_fronts = len(set(map(is_from_script, recipes))) == 2
    return is_of_two_fronts and key.startswith(("model.", "lora.target")) and any(v in (None, "auto") for v in values)


def _changes(checkpoint: Path, before: Tree, recipe: Tree, inputs: Tree) -> Changes:
    parent = RunFolder(checkpoint.parent)
    changes = changed_keys(before, recipe, known := parent.read_inputs())
    old, new = dict(_contents(before, known)), dict(_contents(recipe, inputs))
    changes |= {
        key: (old[key], new[key]) for key in old if None not in (old[key], new.get(key)) and old[key] != new[key]
    }
    for fork in reversed(parent.read_forks()):
        if fork["step"] > step_of(checkpoint):  # it is a copy of the best, from before that fork's changes
            changes |= {key: (was, changes.get(key, (was, now))[1]) for key, (was, now) in fork["changes"].items()}
    return {
        key: values
        for key, values in changes.items()
        if key != "training.output_dir" and values[0] != values[1] and not _is_spelt_out(key, values, (before, recipe))
    }


def plan_fork(checkpoint: Path, recipe: Tree, inputs: Tree) -> Fork:
    """Lists what a fork changes, and refuses by name what its checkpoint cannot carry over."""
    before = RunFolder(checkpoint.parent).read_recipe() or {}
    if is_rl(recipe) != is_rl(before):
        raise UserError(
            f"{checkpoint} is of `rl-dlm {'train' if is_rl(before) else 'sft'}`, and cannot go on under the other "
            "command. To start from its weights alone, give it as model.name."
        )
    changes = _changes(checkpoint, before, recipe, inputs)
    fixed = _FIXED + ("" if is_rl(recipe) else _FIXED_IF_SUPERVISED)
    fixed += _FIXED_IF_TINY if recipe["model"]["name"] == TINY else ""
    if refused := {key: values for key, values in changes.items() if re.fullmatch(fixed, key)}:
        raise UserError(
            f"The weights and the optimiser of {checkpoint} cannot carry over to {'; '.join(describe(refused))}. "
            "Restore these keys, or start from its weights alone, with the checkpoint as model.name."
        )
    if step_of(checkpoint) >= (max_steps := recipe["training"]["max_steps"]):
        raise UserError(f"{checkpoint} leaves no step before training.max_steps ({max_steps}). Raise that.")
    return Fork(checkpoint, changes)
