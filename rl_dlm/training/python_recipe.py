"""Describes the model and rewards of a run that Python started as a recipe would, so that commands can evaluate it."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.training.run_folder import FINAL

_GUARD = re.compile(r"""^if __name__ == ["']__main__["']""", re.MULTILINE)


def model_section(policy: DiffusionLM, dtype: str, folder: Path) -> dict[str, Any]:
    """Names the starting model, or else the trained one if no folder or hub id holds the start as it was."""
    source, spec = policy.source, policy.spec
    if source is None or source.base is None or source.merged_adapters:
        return {"name": str(folder / FINAL), "dtype": dtype}
    section = {"name": source.base.name, "revision": source.base.commit, "dtype": dtype}
    section |= spec.model_dump(mode="json", include={"attention", "block_size", "block_origin", "logit_shift"})
    tokens = {"mask_token": spec.mask_id, "stop_tokens": list(spec.stop_ids)} if policy.tokenizer else {}
    return section | tokens | {"load_in_4bit": getattr(policy.backbone, "is_loaded_in_4bit", None)}


def _reference(function: Any) -> str | None:
    """Returns the `file.py:name` that loads a function, unless it is local, or loading would run its whole script."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module is None or vars(module).get(name) is not function:
        return None
    if module.__package__ and module.__name__ != "__main__":
        return f"{module.__name__}:{name}"
    path = Path(getattr(module, "__file__", None) or "").absolute()
    if not path.is_file() or (module.__name__ == "__main__" and not _GUARD.search(path.read_text(errors="replace"))):
        return None
    return f"{path}:{name}"


def _by_name(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns a reward model's options, unless it or its tokenizer was given loaded. No folder need hold that one."""
    names = {key: options[key] for key in ("model", "tokenizer") if options.get(key) is not None}
    if not all(isinstance(name, str | Path) for name in names.values()):
        return None
    return {**options, **{key: str(Path(name).absolute()) for key, name in names.items() if Path(name).is_dir()}}


def reward_entries(rewards: Sequence[Any], weights: Sequence[float] | None) -> list[dict[str, Any]] | None:
    """Returns the `rewards` section, or None if a function or a model has no name that another process could load."""
    entries = [dict(RewardConfig.model_validate(reward)) for reward in rewards]
    for index, entry in enumerate(entries):
        entry["weight"] = weights[index] if weights else entry["weight"]
        entry["name"] = _reference(entry["name"]) if callable(entry["name"]) else entry["name"]
        entry["options"] = _by_name(entry["options"]) if entry["name"] == "reward_model" else entry["options"]
    return entries if all(entry["name"] and entry["options"] is not None for entry in entries) else None
