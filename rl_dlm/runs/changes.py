"""Compares a recipe with the one that a run has stored, and decides which changes a resume allows."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.runs.layout import is_from_script
from rl_dlm.runs.migrations import is_unrecorded

# These change how a run is paced, split up or watched, and not what a step computes.
_MAY_CHANGE = re.compile(
    r"eval\..*|sampling\.(batch_size|compile|engine|vllm\..*)|model\.(base|device)|data\.(mix\.\d+\.)?decimal_comma"
    r"|training\.(output_dir|max_steps|save_steps|save_total_limit|eval_steps|report_to|on_reward_error"
    r"|gradient_accumulation_steps|activation_checkpointing|positions_per_pass|gather_for_rollouts|merge_for_rollouts"
    r"|extra\.logging_steps|allow_changed_data|metric_for_best_model|greater_is_better|load_best_model_at_end)"
    r"|rewards\.\d+\.(timeout|options\.(workers|memory_mb|processes|output_mb|sandbox|batch_size|device|truncate))"
)
# A script passes objects, and these keys only say where they could be found again.
_WHERE_FOUND = re.compile(r"model\.name|data\.(eval|prefill)|rewards\.\d+\.(name|options\..*)")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key in ("rewards", "data.mix") and isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    elif value is not None:
        yield key, value


def dotted_keys(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored recipe's settings by dotted key."""
    from_script = is_from_script(recipe)
    return {key: value for key, value in _flat(recipe) if not (from_script and _WHERE_FOUND.fullmatch(key))}


def allowed_changes(stored: Mapping[str, Any], recipe: Mapping[str, Any], folder: Path) -> list[str]:
    """Describes each key that a resume changes. Refuses those that would make it another run."""
    old, new = dotted_keys(stored), dotted_keys(recipe)
    changed = [key for key in old | new if old.get(key) != new.get(key) and not is_unrecorded(key, stored, recipe)]
    lines = {key: f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in changed}
    if refused := [line for key, line in lines.items() if not _MAY_CHANGE.fullmatch(key)]:
        raise UserError(
            f"The recipe differs from the one that {folder} was started with:\n  " + "\n  ".join(refused) + "\n"
            "Restore these keys, or start a new run with model.name set to a checkpoint."
        )
    return [f"a changed key, {line}" for line in lines.values()]
