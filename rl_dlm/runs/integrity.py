"""Records a checkpoint's checksums as it is saved, and finds any damage before it is loaded."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from rl_dlm.errors import UserError

PROGRESS = "progress.json"
_THREADS = 8


def checksum(path: Path) -> str | None:
    """Hashes a file, or returns None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    except OSError:
        return None


def _checksums(checkpoint: Path, names: list[str]) -> dict[str, str | None]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(checksum, (checkpoint / name for name in names)), strict=True))


def _seal(progress: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(progress).encode())


def write_progress(checkpoint: Path, progress: dict[str, Any]) -> None:
    """Writes progress.json, once all other files are there. It holds their checksums, and its own."""
    names = sorted(str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if path.is_file())
    progress = progress | {"checksums": _checksums(checkpoint, names)}
    (checkpoint / PROGRESS).write_text(json.dumps(progress | {"checksum": _seal(progress)}))


def _progress(checkpoint: Path) -> dict[str, Any] | None:
    try:
        progress = dict(json.loads((checkpoint / PROGRESS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    if progress.keys() & {"checksum", "checksums"}:  # an older checkpoint has neither
        return progress if progress.pop("checksum", None) == _seal(progress) else None
    return progress if {"step", "processes", "ended_early", "log_bytes"} <= progress.keys() else None


def _damage(checkpoint: Path) -> str | None:
    if (progress := _progress(checkpoint)) is None:
        return f"it has no readable {PROGRESS}"
    recorded = progress.get("checksums", {})
    for name, found in _checksums(checkpoint, list(recorded)).items():
        if found != recorded[name]:
            return f"{name} is {'missing' if found is None else 'not as it was saved'}"
    return None


def read_progress(checkpoint: Path) -> dict[str, Any]:
    if (progress := _progress(checkpoint)) is None:
        raise UserError(
            f"{checkpoint} is damaged: it has no readable {PROGRESS}. Remove it, to resume from the one before."
        )
    return progress


def require_unchanged(best: Path) -> None:
    if damage := _damage(best):
        raise UserError(
            f"The best checkpoint, {best}, is damaged: {damage}. Restore it from a copy, or continue with --resume and "
            "training.load_best_model_at_end=false."
        )


def require_intact(checkpoint: Path) -> None:
    if damage := _damage(checkpoint):
        raise UserError(f"{checkpoint} is damaged: {damage}. Restore it from a copy, or resume from another.")


def require_whole(checkpoints: list[Path]) -> None:
    """Refuses a run whose newest checkpoint is damaged, and names the newest that is whole."""
    if not checkpoints or (damage := _damage(checkpoints[-1])) is None:
        return
    whole = next((each for each in reversed(checkpoints[:-1]) if _damage(each) is None), None)
    later = checkpoints[checkpoints.index(whole) + 1 :] if whole else checkpoints
    then = f"resume from {whole.name}, which is whole" if whole else "start again"
    raise UserError(
        f"{checkpoints[-1]} is damaged: {damage}. "
        f"Restore it from a copy, or remove {', '.join(each.name for each in later)} to {then}."
    )
