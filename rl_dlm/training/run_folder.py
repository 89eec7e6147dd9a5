"""Guards and writes the files of a run. Only rank 0 changes them."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import yaml

from rl_dlm.errors import UserError

FORMAT_VERSION = 2
MARKER, RECIPE, METRICS, SAMPLES, FINAL = "run.json", "recipe.yaml", "metrics.jsonl", "samples.jsonl", "final"
LOGS = (METRICS, SAMPLES)
STAGING, DISCARDED = ".saving", ".deleting"
PROGRESS = "progress.json"

# These change how a run is paced, split up or watched, and not what a step computes.
MAY_CHANGE = re.compile(
    r"eval\..*|sampling\.(batch_size|compile|engine|vllm\..*)|model\.(base|device)|training\.(output_dir|max_steps|save_steps|save_total_limit"
    r"|eval_steps|report_to|on_reward_error|gradient_accumulation_steps|activation_checkpointing|positions_per_pass"
    r"|gather_for_rollouts|merge_for_rollouts|logging_steps|eval_strategy|num_train_epochs)"
)
# The keys that an older run's recipe lacks, with what it did without them.
ADDED_KEYS = {
    "sampling.compile": False,
    "estimator.cache": "exact",
    "objective.dynamic_sampling": False,
    "objective.max_sampling_rounds": 10,
    "objective.sapo_temperature_pos": 1.0,
    "objective.sapo_temperature_neg": 1.05,
    "objective.top_entropy_quantile": 1.0,
}
# A run that was started from Python stores these sections inside `training`.
_NESTED = re.compile(r"^training\.(?=(sampling|estimator|objective|eval)\.)")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    elif value is not None:
        yield _NESTED.sub("", key), value


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = (ADDED_KEYS | dict(_flat(recipe)) for recipe in (before, after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.staging = self.path / STAGING
        self._lock: IO[str] | None = None

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints, oldest first. Each is whole, since it got its name only then."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def _own_files(self) -> list[Path]:
        names = (RECIPE, *LOGS, FINAL, "tensorboard", STAGING, DISCARDED)
        return [*self.checkpoints(), *(self.path / name for name in names if (self.path / name).exists())]

    def stored_recipe(self) -> Path | None:
        """Returns the recipe of the folder's run, if it has one. Refuses a run that this release cannot resume."""
        if not (self.path / MARKER).exists() or not self._own_files():
            return None
        if json.loads((self.path / MARKER).read_bytes())["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer rl-dlm. Upgrade to resume it.")
        return self.path / RECIPE if (self.path / RECIPE).exists() else None

    def check(self, recipe: Mapping[str, Any], resume: bool, overwrite: bool) -> list[str]:
        """Refuses what would lose or mix up a run, and describes the changes that a resume allows."""
        if resume and overwrite:
            raise UserError("--resume and --overwrite contradict each other. Choose one.")
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Set training.output_dir to a folder.")
        if not (used := self._own_files()):
            return []
        if not (self.path / MARKER).exists():
            raise UserError(f"{self.path} holds {used[0].name}, but no run. Choose another training.output_dir.")
        if not resume and not overwrite:
            raise UserError(
                f"{self.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
                "or choose another training.output_dir."
            )
        if overwrite:
            start = Path(recipe.get("model", {}).get("name", "")).absolute()
            if any(start.is_relative_to(path) for path in used):
                raise UserError(f"--overwrite would delete the starting model, {start}. Choose another output_dir.")
            return []
        stored = self.stored_recipe()
        changes = changed_keys(yaml.safe_load(stored.read_bytes()), recipe) if stored else {}
        lines = {key: f"{key}: {old!r} -> {new!r}" for key, (old, new) in changes.items()}
        if refused := [line for key, line in lines.items() if not MAY_CHANGE.fullmatch(key)]:
            raise UserError(
                f"The recipe differs from the one that {self.path} was started with:\n  " + "\n  ".join(refused) + "\n"
                "Restore these keys, or start a new run with model.name set to a checkpoint."
            )
        return list(lines.values())

    def open(self, recipe: Mapping[str, Any], resume: bool, overwrite: bool) -> Path | None:
        """Takes the folder for this run. Returns the checkpoint to continue from, with the logs cut back to it."""
        self.check(recipe, resume, overwrite)
        try:
            self._take()
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.path}. Stop it first.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Set another training.output_dir."
            ) from None
        for path in (self.path / DISCARDED, self.staging, *(self._own_files() if overwrite else ())):
            self._discard(path)
        self.staging.write_text(yaml.safe_dump(dict(recipe), sort_keys=False, allow_unicode=True), encoding="utf-8")
        self.staging.replace(self.path / RECIPE)
        checkpoint = next(reversed(self.checkpoints()), None)
        sizes = read_progress(checkpoint)["log_bytes"] if checkpoint else {}
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                log.truncate(min(log.tell(), sizes.get(name, 0)))
        return checkpoint

    def _take(self) -> None:
        """Locks the folder, and marks it with the format that this release writes."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / MARKER).touch()
        self._lock = (self.path / MARKER).open("r+")
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Written over the old version, and never emptied, so that a kill leaves one of the two.
        print(json.dumps({"format_version": FORMAT_VERSION}), file=self._lock, flush=True)
        self._lock.truncate()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        try:
            with (self.path / name).open("a", encoding="utf-8") as log:
                log.writelines(json.dumps(record, default=str) + "\n" for record in records)
        except OSError as error:
            raise UserError(f"Cannot write {self.path / name}: {error.strerror}. Mend that, then --resume.") from None

    def write_progress(self, checkpoint: Path, **progress: Any) -> None:
        for name in LOGS:
            _sync(self.path / name)
        sizes = {name: (self.path / name).stat().st_size for name in LOGS}
        (checkpoint / PROGRESS).write_text(json.dumps({"log_bytes": sizes, **progress}))

    def publish(self, name: str, keep: int | None = None) -> None:
        """Moves a staged folder into place once it is all on disk, and only then drops older checkpoints."""
        staged = self.staging / name
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        self._discard(self.path / name)
        staged.rename(self.path / name)
        _sync(self.path)
        for path in (self.staging, *(self.checkpoints()[:-keep] if keep else ())):
            self._discard(path)

    def _discard(self, path: Path) -> None:
        """Deletes a path. It renames first, so that a kill never leaves half a folder under a checkpoint's name."""
        if path.is_dir():
            shutil.rmtree(path.rename(self.path / DISCARDED))
        else:
            path.unlink(missing_ok=True)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / PROGRESS).read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{checkpoint} is damaged: it has no readable {PROGRESS}. Remove it, then resume.") from None


def read_progress_to_resume(checkpoint: Path, max_steps: int) -> dict[str, Any]:
    """Reads a checkpoint's progress, and refuses one that is past the run's end."""
    progress = read_progress(checkpoint)
    if progress["step"] > max_steps:
        raise UserError(f"{checkpoint} is past training.max_steps ({max_steps}). Raise it.")
    return progress
