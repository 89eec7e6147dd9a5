"""Reads and writes the files of a run. Only rank 0 changes them."""

import errno
import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import yaml

from rl_dlm.errors import UserError
from rl_dlm.logs import json_line
from rl_dlm.runs.integrity import read_progress, require_intact, require_whole, write_progress
from rl_dlm.runs.layout import (
    BEST,
    DASHBOARDS,
    DISCARDED,
    EVAL_ROWS,
    EXTENDING,
    FINAL,
    FORKS,
    FORMAT_VERSION,
    INPUTS,
    MARKER,
    METRICS,
    RECIPE,
    SAMPLES,
    STAGING,
)
from rl_dlm.runs.migrations import upgraded
from rl_dlm.secrets import redacted

logger = logging.getLogger(__name__)

LOGS = (METRICS, SAMPLES)
_parsed = lru_cache(yaml.safe_load)  # a start or a table reads each recipe many times


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def is_checkpoint(path: Path) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", path.name))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RunFolder:
    """Reads and writes one run's folder, so that a kill at any moment leaves it whole."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.staging = self.path / STAGING
        self._lock: IO[str] | None = None
        self._whole: list[Path] = []

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoints(self) -> list[Path]:
        """Lists the checkpoints, oldest first. Each is whole, since it got its name only then."""
        return sorted(filter(is_checkpoint, self.path.glob("checkpoint-*")), key=step_of)

    def own_files(self) -> list[Path]:
        """Lists what a run has written here. Nothing else is ever deleted."""
        names = [RECIPE, INPUTS, EVAL_ROWS, *LOGS, FINAL, "tensorboard", STAGING, DISCARDED, EXTENDING, BEST]
        names += [DASHBOARDS, FORKS]
        return [*self.checkpoints(), *(self.path / name for name in names if os.path.lexists(self.path / name))]

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its end since it last started."""
        return (self.path / FINAL).exists() and not (self.path / EXTENDING).exists()

    def final_step(self) -> int:
        """Returns the step at which `final` was written, or 0 if there is none."""
        if not (self.path / FINAL).exists():
            return 0
        if (self.path / EXTENDING).exists():
            return int((self.path / EXTENDING).read_text() or 1)  # format 2 left it empty
        logged = max((line["step"] for line in self.read_metrics()), default=0)
        return logged or (self.read_recipe() or {}).get("training", {}).get("max_steps", 1)

    @property
    def outlives_checkpoints(self) -> bool:
        """Whether `final` is later than every checkpoint, so that a resume could only go back behind it."""
        return self.final_step() > max(map(step_of, self.checkpoints()), default=0)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns those lines of the metrics that are whole."""
        lines = []
        with suppress(OSError), (self.path / METRICS).open("rb") as log:
            for line in log:
                with suppress(ValueError):
                    lines.append(json.loads(line))
        return lines

    def mark_unfinished(self) -> None:
        """Notes that `final` is saved in the middle of the run, and so is no result that a resume must keep."""
        self._replace(EXTENDING, "0")

    def require_whole(self, forked: Path | None = None) -> None:
        """Refuses a damaged checkpoint: the `forked` one, or else the newest. That reads it all, so it is done once."""
        if (found := [forked] if forked else self.checkpoints()) != self._whole:
            if forked:
                require_intact(forked)
            else:
                require_whole(found)
            self._whole = found

    def read_inputs(self) -> dict[str, Any]:
        return self._read_json(INPUTS) or {}

    def read_forks(self) -> list[dict[str, Any]]:
        """Lists the forks that led to this run, oldest first. Each has a `run`, a `step` and `changes`."""
        if not (self.path / FORKS).exists():
            return []
        match self._read_json(FORKS):
            case {"forks": [*_, {"run": str(), "step": int(), "changes": dict()}] as forks}:
                return list(forks)
        raise UserError(f"{self.path / FORKS} is damaged. Remove it, to treat the run as one that was never forked.")

    def read_dashboards(self) -> dict[str, Any]:
        return self._read_json(DASHBOARDS) or {}

    def write_dashboards(self, ids: Mapping[str, str]) -> None:
        self._replace(DASHBOARDS, json.dumps(self.read_dashboards() | dict(ids)) + "\n")

    def stored_recipe(self) -> Path | None:
        """Returns the recipe of the folder's run, if it has one. Refuses a run that this release cannot resume."""
        if not (self.path / MARKER).exists() or not self.own_files():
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
            if isinstance(recipe := _parsed(path.read_bytes()), dict) and "training" in recipe:
                return redacted(upgraded(recipe, self.path))  # earlier formats stored secrets
        raise UserError(f"{path} is damaged. Remove it, to resume with the recipe that you give, unchecked.")

    def open(
        self,
        recipe: Mapping[str, Any],
        inputs: Mapping[str, Any],
        eval_rows: Sequence[Mapping[str, Any]],
        overwrite: bool,
        forks: Sequence[Mapping[str, Any]] = (),
    ) -> Path | None:
        """Takes the folder for a run that `guard.check` has passed, and cuts its logs back to the newest checkpoint.

        Returns that checkpoint, if there is one. With `forks`, it is the other run's that the last one names, and the
        logs start as copies of that run's.
        """
        try:
            self._take()
            for path in (self.path / DISCARDED, self.staging, *(self.own_files() if overwrite else ())):
                self._discard(path)
            if forks:  # first, so that no resume after a kill takes this for a run that starts at step 0
                self._replace(FORKS, json.dumps({"forks": forks}, indent=2) + "\n")
            place = {"folder": str(self.path.resolve()), "output_dir": recipe["training"].get("output_dir")}
            self._replace(INPUTS, json.dumps({**place, **inputs}, indent=2) + "\n")
            # After a write that a full disk would refuse, and before the recipe that `final` no longer ends.
            if self.is_finished:
                self._replace(EXTENDING, str(self.final_step()))
            self._replace(RECIPE, yaml.safe_dump(dict(recipe), sort_keys=False, allow_unicode=True))
            if eval_rows:
                self._replace(EVAL_ROWS, "".join(json_line(dict(row)) + "\n" for row in eval_rows))
            checkpoint = next(reversed(self.checkpoints()), None)
            if forks:
                checkpoint = RunFolder(forks[-1]["run"]).checkpoint(forks[-1]["step"])
                for log in (checkpoint.with_name(name) for name in LOGS if checkpoint.with_name(name).exists()):
                    shutil.copyfile(log, self.path / log.name)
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
        self._whole = []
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

    def publish(self, name: str, best: Path | None = None) -> None:
        """Moves a staged folder into place once it is all on disk."""
        staged = self.staging / name
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        if os.path.lexists(self.path / name):  # the earlier one is deleted only once the new one has its name
            (self.path / name).rename(self.staging / DISCARDED)
        staged.rename(self.path / name)
        _sync(self.path)
        if name == FINAL:
            (self.path / EXTENDING).unlink(missing_ok=True)
        self._discard(self.staging)
        self.link_best(best)

    def rotate(self, keep: int, best: Path | None, good: Collection[Path]) -> None:
        """Drops older checkpoints. The newest and the `best` stay and count towards `keep`, and `good` ones stay."""
        found = self.checkpoints()
        others = [path for path in found[:-1] if path != best]
        for path in others[: max(0, len(found) - keep)]:
            if path not in good:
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
