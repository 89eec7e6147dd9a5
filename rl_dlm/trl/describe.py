"""Describes the model and rewards of a run that Python started as a recipe would, so that commands can evaluate it."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.identity import content_id
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.turns import TurnsConfig, named
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.runs.guard import RunRecord
from rl_dlm.runs.layout import EVAL_ROWS, FINAL, SCRIPT
from rl_dlm.runs.provenance import LOADED_MODEL
from rl_dlm.secrets import redacted
from rl_dlm.training.setup import Setup
from rl_dlm.user_functions import name_of

_GUARD = re.compile(r"""^if __name__ == ["']__main__["']""", re.MULTILINE)


def _model_section(policy: DiffusionLM, dtype: str, start: str | None) -> dict[str, Any]:
    """Names the starting model, or else the trained one if no folder or hub id holds the start as it was."""
    source, spec = policy.source, policy.spec
    if not (source and source.base) or source.merged_adapters or start not in (None, source.loaded_digest):
        return {"name": f"./{FINAL}", "dtype": dtype}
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


def _reward_entry(reward: RewardConfig) -> dict[str, Any]:
    """Returns an entry of `rewards`. A function or a model that no other process could load is marked as a script's."""
    name = _reference(reward.name) if callable(reward.name) else reward.name
    options = _by_name(reward.options) if name == "reward_model" else reward.options
    if name is None or options is None:
        name, options = f"{SCRIPT}:{name_of(reward.name)}", {}
    return dict(reward) | {"name": name, "options": to_jsonable_python(options, fallback=name_of)}


def _turns_section(turns: TurnsConfig) -> dict[str, Any]:
    def name(function: Any) -> str:
        return _reference(function) or f"{SCRIPT}:{name_of(function)}"

    return {key: named(value, name) for key, value in turns} | {"sandbox": turns.sandbox.model_dump()}


def with_objects_described(record: RunRecord, setup: Setup, start: str | None) -> RunRecord:
    """Puts names in place of a script's model, rewards and held-out rows, so that `rl-dlm eval` can read the run.

    `start` is the digest of the model's weights, if the script passed it loaded.
    """
    policy, inputs, folders = setup.backend.policy, record.inputs, record.model_folders
    described = {
        "model": _model_section(policy, str(setup.backend.dtype).removeprefix("torch."), start),
        "rewards": list(map(_reward_entry, setup.recipe.rewards)),
        "turns": setup.recipe.turns and _turns_section(setup.recipe.turns),
        "data": record.recipe["data"] | ({"eval": f"./{EVAL_ROWS}", "prefill": True} if setup.held_out else {}),
    }
    if start is not None:
        models = {LOADED_MODEL: start}
        if (source := policy.source) and source.folders and start == source.loaded_digest:  # so it is as if by name
            own, base = map(str, source.folders)
            with suppress(UserError):  # its folder is gone
                models["model.name"] = content_id(ModelConfig(name=own, base=base if base != own else None))
        inputs = {**inputs, "models": inputs["models"] | models}
        named_in_config = [Path(name).absolute() for name in [policy.backbone.config.name_or_path] if name]
        folders = [*named_in_config, *(policy.source.folders if policy.source else ())]
    return RunRecord(redacted({**record.recipe, **described}), inputs, [each.row for each in setup.held_out], folders)
