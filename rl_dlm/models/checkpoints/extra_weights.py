"""Reads and writes a method's extra weights: part.json and part.safetensors in a model's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.files import read_json
from rl_dlm.models.checkpoints.stored import open_tensors, write_tensors
from rl_dlm.models.extra_weights import SUBMODULE_NAME, ExtraWeights, StoredExtraWeights

SETTINGS_FILE, WEIGHTS_FILE = "part.json", "part.safetensors"
VERSION = 1
# The published DSL-LLaDA checkpoints hold their extra weights among the backbone's tensors, under these prefixes.
PUBLISHED_PREFIXES = ("noise_embed.", "converter.", "log_snr_max")


def read_extra_weights(folder: Path, backbone_files: Sequence[Path] = ()) -> StoredExtraWeights | None:
    """Reads the folder's extra weights, or else those that its authors put in `backbone_files`, if there are any."""
    if (folder / SETTINGS_FILE).exists():
        content = read_json(folder / SETTINGS_FILE)
        if content.get("version") != VERSION:
            raise UserError(f"{folder / SETTINGS_FILE} is not of version {VERSION}. Upgrade rl-dlm.")
        tensors = {name: tensor[...] for name, tensor in open_tensors([folder / WEIGHTS_FILE]).items()}
        return StoredExtraWeights(content["kind"], content["settings"], tensors)
    found = {name: t[...] for name, t in open_tensors(backbone_files).items() if name.startswith(PUBLISHED_PREFIXES)}
    return StoredExtraWeights("dsl", {}, found) if found else None


def write_extra_weights(extra: ExtraWeights | StoredExtraWeights, folder: Path, gathered: Mapping[str, Tensor]) -> None:
    """Writes the two files. Tensors that are also in `gathered`, a backbone's state dict, are taken from there."""
    tensors = {name: gathered.get(f"{SUBMODULE_NAME}.{name}", t) for name, t in extra.state_dict().items()}
    write_tensors(tensors, folder / WEIGHTS_FILE)
    content = {"version": VERSION, "kind": extra.kind, "settings": extra.settings}
    (folder / SETTINGS_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def without_extra_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{SUBMODULE_NAME}.")}
