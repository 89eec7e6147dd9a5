"""Guards and writes the files of a run. Only rank 0 changes them."""

import errno
import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import yaml

from rl_dlm.errors import UserError
from rl_dlm.logs import json_line
from rl_dlm.runs.changes import allowed_changes
from rl_dlm.runs.integrity import read_progress, require_whole, write_progress
from rl_dlm.runs.layout import (
    BEST,
    DISCARDED,
    EVAL_ROWS,
    EXTENDING,
    FINAL,
    FORMAT_VERSION,
    INPUTS,
    MARKER,
    METRICS,
    RECIPE,
    SAMPLES,
    STAGING,
    is_from_script,
)
from rl_dlm.runs.migrations import upgraded
from rl_dlm.runs.provenance import changed_inputs

logger = logging.getLogger(__name__)

LOGS = (METRICS, SAMPLES)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RunRecord(NamedTuple):
    """Says how a run was started. The folder keeps it, and a resume is checked against it."""

    recipe: Mapping[str, Any]
    inputs: Mapping[str, Any]
    """The fingerprints of its rows, files and packages."""
    eval_rows: Sequence[Mapping[str, Any]] = ()
    """The held-out rows, if a script passed them and no file holds them."""


class RunFolder:
    """Reads and writes one run's folder, and refuses whatever would lose or mix up a run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.staging = self.path / STAGING
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints, oldest first. Each is whole, since it got its name only then."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=_step_of)

    def _own_files(self) -> list[Path]:
        names = (RECIPE, INPUTS, EVAL_ROWS, *LOGS, FINAL, "tensorboard", STAGING, DISCARDED, EXTENDING, BEST)
        return [*self.checkpoints(), *(self.path / name for name in names if os.path.lexists(self.path / name))]

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its end since it last started."""
        return (self.path / FINAL).exists() and not (self.path / EXTENDING).exists()

    def read_inputs(self) -> dict[str, Any]:
        return self._read_json(INPUTS) or {}

    def stored_recipe(self) -> Path | None:
        """Returns the recipe of the folder's run, if it has one. Refuses a run that this release cannot resume."""
        if not (self.path / MARKER).exists() or not self._own_files():
            return None
        version = (self._read_json(MARKER) or {}).get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer rl-dlm. Upgrade to resume it.")
        return self.path / RECIPE if (self.path / RECIPE).exists() else None

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """Reads one of the folder's small records. Returns None if it is missing or damaged."""
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def read_recipe(self) -> dict[str, Any] | None:
        if (path := self.stored_recipe()) is None:
            return None
        with suppress(yaml.YAMLError):
            if isinstance(recipe := yaml.safe_load(path.read_bytes()), dict) and "training" in recipe:
                return upgraded(recipe, self.path)
        raise UserError(f"{path} is damaged. Remove it, to resume with the recipe that you give, unchecked.")

    def check(self, recipe: Mapping[str, Any], resume: bool, overwrite: bool) -> list[str]:
        """Refuses what would lose or mix up a run, and describes the changes that a resume allows."""
        if resume and overwrite:
            raise UserError("A run cannot both resume and overwrite. Choose one.")
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Set training.output_dir to a folder.")
        if not (used := self._own_files()):
            return []
        if not (self.path / MARKER).exists():
            raise UserError(f"{self.path} holds {used[0].name}, but no run. Choose another training.output_dir.")
        if not resume and not overwrite:
            raise UserError(
                f"{self.path} already holds a run. Pass --resume to continue it, --overwrite to replace it, "
                "or choose another training.output_dir. In Python, train() takes resume_from_checkpoint and overwrite."
            )
        if overwrite:
            start = Path(recipe["model"]["name"]).absolute()
            if not is_from_script(recipe) and any(start.is_relative_to(path) for path in used):
                raise UserError(f"--overwrite would delete the starting model, {start}. Choose another output_dir.")
            return []
        changes = allowed_changes(stored, recipe, self.path) if (stored := self.read_recipe()) else []
        if (self.path / BEST).exists() and not recipe["training"]["metric_for_best_model"]:
            raise UserError(
                f"{self.path} keeps a best checkpoint, which could be deleted without training.metric_for_best_model. "
                f"Set that again, or remove the link {BEST}."
            )
        max_steps = recipe["training"]["max_steps"]
        for newest in self.checkpoints()[-1:]:
            if _step_of(newest) > max_steps:
                raise UserError(f"{newest} is past training.max_steps ({max_steps}). Raise it.")
        return changes

    def open(self, record: RunRecord, resume: bool, overwrite: bool) -> Path | None:
        """Takes the folder for this run. Returns the checkpoint to continue from, with the logs cut back to it.

        What it refuses leaves the folder as it was.
        """
        self.check(record.recipe, resume, overwrite)
        if resume and self.checkpoints():
            self._check_resume(record)
        try:
            self._take()
            for path in (self.path / DISCARDED, self.staging, *(self._own_files() if overwrite else ())):
                self._discard(path)
            self._replace(INPUTS, json.dumps(record.inputs, indent=2) + "\n")
            # After a write that a full disk would refuse, and before the recipe that `final` no longer ends.
            if (self.path / FINAL).exists():
                (self.path / EXTENDING).touch()
            self._replace(RECIPE, yaml.safe_dump(dict(record.recipe), sort_keys=False, allow_unicode=True))
            if record.eval_rows:
                self._replace(EVAL_ROWS, "".join(json_line(dict(row)) + "\n" for row in record.eval_rows))
            checkpoint = next(reversed(self.checkpoints()), None)
            for name in LOGS:
                self._cut_back(name, read_progress(checkpoint)["log_bytes"].get(name, 0) if checkpoint else 0)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.path}. Stop it first.") from None
        except OSError as error:
            advice = "Free some space, or set" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Set"
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. {advice} another training.output_dir."
            ) from None
        return checkpoint

    def _check_resume(self, record: RunRecord) -> None:
        require_whole(self.checkpoints())
        for name in (MARKER, INPUTS):
            if (self.path / name).exists() and self._read_json(name) is None:
                logger.warning("%s is damaged, so it cannot be checked. It is written again.", self.path / name)
        allowed = record.recipe["training"]["allow_changed_data"]
        for change in changed_inputs(self.read_inputs(), record.inputs, allowed):
            logger.warning("Resuming with %s", change)

    def _replace(self, name: str, text: str) -> None:
        try:
            self.staging.write_text(text, encoding="utf-8")
            self.staging.replace(self.path / name)
        finally:
            self.staging.unlink(missing_ok=True)

    def _cut_back(self, name: str, size: int) -> None:
        """Cuts a log back to `size` bytes, or to its last whole line if it has lost some."""
        with (self.path / name).open("ab") as log:
            if log.tell() < size:
                logger.warning("%s has lost lines, which the run cannot write again.", self.path / name)
                size = (self.path / name).read_bytes().rfind(b"\n") + 1
            log.truncate(size)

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
            with suppress(OSError):  # on a full disk it tries its failed write again
                self._lock.close()

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        try:
            with (self.path / name).open("a", encoding="utf-8") as log:
                log.writelines(json_line(record) + "\n" for record in records)
        except OSError as error:
            raise UserError(f"Cannot write {self.path / name}: {error.strerror}. Mend that, then --resume.") from None

    def write_progress(self, checkpoint: Path, **progress: Any) -> None:
        for name in LOGS:
            _sync(self.path / name)
        sizes = {name: (self.path / name).stat().st_size for name in LOGS}
        write_progress(checkpoint, {"log_bytes": sizes, **progress})

    def publish(self, name: str, keep: int | None = None, best: Path | None = None) -> None:
        """Moves a staged folder into place once it is all on disk, and only then drops older checkpoints.

        The newest and the `best` always stay, and count towards `keep`.
        """
        staged = self.staging / name
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        self._discard(self.path / name)
        staged.rename(self.path / name)
        _sync(self.path)
        if name == FINAL:
            (self.path / EXTENDING).unlink(missing_ok=True)
        self._discard(self.staging)
        self.link_best(best)
        found = self.checkpoints()
        others = [path for path in found[:-1] if path != best]
        for path in others[: max(0, len(found) - keep)] if keep else ():
            self._discard(path)

    def link_best(self, best: Path | None) -> None:
        """Points the link `best-checkpoint` at this checkpoint, or removes it."""
        self._discard(link := self.path / BEST)  # a copy of the run may have made it a folder
        if best is not None:
            try:
                link.symlink_to(best.name)
            except OSError as error:  # mounted object stores have no links
                logger.warning("Cannot make the link %s: %s. The best is %s.", link, error.strerror, best.name)

    def _discard(self, path: Path) -> None:
        """Deletes a path. It renames first, so that a kill never leaves half a folder under a checkpoint's name."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(self.path / DISCARDED))
        else:
            path.unlink(missing_ok=True)
