"""What a continuous method adds to a model, in the form in which it is saved beside the backbone."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.models.files import read_json
from rl_dlm.models.stored import open_tensors

PART_SETTINGS, PART_WEIGHTS = "part.json", "part.safetensors"
VERSION = 1
# A part that is being trained hangs on the backbone under this name, so that DDP and ZeRO see it.
ATTACHED = "rl_dlm_part"
# The released DSL-LLaDA checkpoints hold their part among the backbone's tensors.
PUBLISHED_DSL = ("noise_embed.", "converter.", "log_snr_max")


class Part(nn.Module):
    kind: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class StoredPart:
    """A part that no method has built yet. It is saved again unchanged."""

    kind: str
    settings: dict[str, Any]
    tensors: Mapping[str, Tensor]

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.tensors)


def read_part(folder: Path, backbone_files: Sequence[Path] = ()) -> StoredPart | None:
    if (folder / PART_SETTINGS).exists():
        content = read_json(folder / PART_SETTINGS)
        if content.get("version") != VERSION:
            raise UserError(f"{folder / PART_SETTINGS} is not of version {VERSION}. Upgrade rl-dlm.")
        tensors = {name: tensor[...] for name, tensor in open_tensors([folder / PART_WEIGHTS]).items()}
        return StoredPart(content["kind"], content["settings"], tensors)
    found = {name: t[...] for name, t in open_tensors(backbone_files).items() if name.startswith(PUBLISHED_DSL)}
    return StoredPart("dsl", {}, found) if found else None


def write_part(part: Part | StoredPart, folder: Path, gathered: Mapping[str, Tensor]) -> None:
    """`gathered` is a backbone's state dict, whose entries for an attached part take precedence."""
    tensors = {name: gathered.get(f"{ATTACHED}.{name}", t).contiguous() for name, t in part.state_dict().items()}
    save_file(tensors, folder / PART_WEIGHTS, {"format": "pt"})
    content = {"version": VERSION, "kind": part.kind, "settings": part.settings}
    (folder / PART_SETTINGS).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def without_part(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{ATTACHED}.")}
