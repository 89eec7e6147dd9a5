"""Finds and reads a checkpoint's files, in a local folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers.utils import logging

from rl_dlm.errors import UserError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
UNUSED_WEIGHTS = "unused.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Configs, the tokenizer, the licence, and the authors' code, which is copied to an export and never run.
SMALL_FILES = (
    "*config.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.jinja",
    "*.py",
    "LICENSE*",
    UNUSED_WEIGHTS,
)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object from a file. A missing file gives an empty one if it is `optional`."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


@dataclass(frozen=True)
class Checkpoint:
    """A local folder with a model's or an adapter's files. With a `hub_id`, it is a snapshot in the hub's cache."""

    folder: Path
    hub_id: str | None = None

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.hub_id else None

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files. It may download them, so call it once everything else has been checked."""
        if (self.folder / WEIGHTS_INDEX).exists() and not (self.folder / WEIGHTS).exists():
            names = sorted(set(read_json(self.folder / WEIGHTS_INDEX).get("weight_map", {}).values()))
        else:
            names = [WEIGHTS]
        files = [self.folder / name for name in names]
        if self.hub_id and not all(file.exists() for file in files):
            self._download_weights(self.hub_id, names)
        for file in files:
            if not file.exists():
                raise UserError(
                    f"{self.hub_id or self.folder} has no {file.name}. Weights must be complete and in safetensors "
                    "format: copy or download them again, or convert a .bin file with save_pretrained."
                )
        return files

    def _download_weights(self, hub_id: str, names: list[str]) -> None:
        try:
            if is_offline_mode():
                raise OSError("HF_HUB_OFFLINE is set")
            _download(hub_id, self.commit, names)
        except Exception as error:  # the hub client and its HTTP library share no base class
            cause = " ".join(str(error).split()).rstrip(".")
            raise UserError(
                f"The cache has the config of {hub_id} but not all its weights, and they cannot be fetched: {cause}.\n"
                f"On a machine that is online and shares this cache, run: hf download {hub_id} --revision {self.commit}"
            ) from error

    def small_files(self) -> dict[str, bytes]:
        """Returns the content of each file that matches `SMALL_FILES`, by name."""
        paths = {path for pattern in SMALL_FILES for path in self.folder.glob(pattern) if path.is_file()}
        return {path.name: path.read_bytes() for path in sorted(paths)}


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    # Given a commit, huggingface_hub 1.x would go online for a list of files even in offline mode.
    offline = is_offline_mode()
    return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, local_files_only=offline))


def locate(name: str, revision: str | None = None) -> Checkpoint:
    """Finds the checkpoint that a folder or a hub id names. Downloads all its files but a full model's weights."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise UserError(f"`revision` applies to a hub id, but {name} is a folder. Remove it.")
        checkpoint = Checkpoint(path.resolve())
    elif path.exists():
        raise UserError(f"{name} is a file. Name the model's folder.")
    else:
        patterns = [*SMALL_FILES, WEIGHTS_INDEX, ADAPTER_WEIGHTS, "diffusion.json", "part.*", "merged/*", "base/*"]
        try:
            with no_progress_bars():
                checkpoint = Checkpoint(_download(name, revision, patterns), name)
        except HFValidationError as error:
            raise UserError(f"There is no model folder {path.absolute()}.") from error
        except OSError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"{name} is not a folder, and the hub did not supply it: {reason}") from error
    if not any((checkpoint.folder / file).exists() for file in ("config.json", ADAPTER_CONFIG)):
        final = path / "final"
        hint = f"Did you mean {final}?" if final.is_dir() else "Name a model folder or an adapter folder."
        raise UserError(f"{name} has neither config.json nor {ADAPTER_CONFIG}. {hint}")
    return checkpoint
