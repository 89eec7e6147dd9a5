"""Finds and reads a checkpoint's files, in a local folder or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HFValidationError
from transformers.utils import logging

from rl_dlm.errors import UserError
from rl_dlm.models.hub import Snapshot, open_snapshot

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
# A mirror of the hub may list no files, so they are asked for by name, as transformers does.
_HUB_FILES = (
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json", WEIGHTS_INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "LICENSE", "LICENSE.md", "LICENSE.txt"),
    *(ADAPTER_CONFIG, ADAPTER_WEIGHTS, "diffusion.json", "part.json", "part.safetensors", UNUSED_WEIGHTS),
)
# A class in a config's auto_map, or a relative import in the authors' code.
_MODULE = re.compile(r'"(\w+)\.[A-Z]\w*"|^\s*from \.(\w+) import|^\s*from \. import (\w+)', re.MULTILINE)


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


def _weight_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
        return sorted(set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values()))
    return [WEIGHTS]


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
        names = _weight_names(self.folder)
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
            Snapshot(hub_id, self.folder, online=True).download(names)
        except OSError as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise UserError(
                f"The cache has the config of {hub_id} but not all its weights, and they cannot be fetched: {cause}. "
                f"On a machine that is online and shares this cache, run: hf download {hub_id} --revision {self.commit}"
            ) from error

    def small_files(self) -> dict[str, bytes]:
        """Returns the content of each file that matches `SMALL_FILES`, by name."""
        paths = {path for pattern in SMALL_FILES for path in self.folder.glob(pattern) if path.is_file()}
        return {path.name: path.read_bytes() for path in sorted(paths)}


def _download_folder(snapshot: Snapshot, prefix: str = "") -> None:
    """Downloads a folder's small files, the code that they name, and the subfolders that saving here may have made."""
    folder, asked, names = snapshot.folder / prefix, set[str](), set(_HUB_FILES)
    while names:
        snapshot.download([prefix + name for name in names])
        asked |= names
        paths = [folder / name for name in names if name.endswith(("config.json", ".py"))]
        text = "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in paths if path.exists())
        names = {f"{''.join(groups)}.py" for groups in _MODULE.findall(text)} - asked
    if not (folder / "diffusion.json").exists():
        return
    for inner in ("authors", "base"):
        snapshot.download([f"{prefix}{inner}/config.json"])
        if (folder / inner / "config.json").exists():
            _download_folder(snapshot, f"{prefix}{inner}/")
    if (folder / "base/config.json").exists():
        snapshot.download([f"{prefix}base/{name}" for name in _weight_names(folder / "base")])
    for index in count():
        snapshot.download([f"{prefix}merged/{index}/{name}" for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)])
        if not (folder / f"merged/{index}" / ADAPTER_CONFIG).exists():
            break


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
        try:
            with no_progress_bars():
                _download_folder(snapshot := open_snapshot(name, revision, ("config.json", ADAPTER_CONFIG)))
            checkpoint = Checkpoint(snapshot.folder, name)
        except HFValidationError as error:
            raise UserError(
                f"There is no model folder {path.absolute()}. If it has moved, name its new place."
            ) from error
        except OSError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"{name} is not a folder, and the hub did not supply it: {reason}") from error
    if not any((checkpoint.folder / file).exists() for file in ("config.json", ADAPTER_CONFIG)):
        final = path / "final"
        hint = f"Did you mean {final}?" if final.is_dir() else "Name a model folder or an adapter folder."
        raise UserError(f"{name} has neither config.json nor {ADAPTER_CONFIG}. {hint}")
    return checkpoint
