"""Compares a recipe with the one that a run has stored, and decides which changes a resume allows."""

import re
from collections.abc import Iterator, Mapping
from os.path import exists
from pathlib import Path
from typing import Any

from rl_dlm.errors import RESUME_FROM, UserError
from rl_dlm.runs.integrity import checksum
from rl_dlm.runs.layout import is_from_script
from rl_dlm.runs.migrations import is_unrecorded
from rl_dlm.runs.paths import split_path
from rl_dlm.secrets import is_reference_to_secret

Changes = dict[str, tuple[Any, Any]]
"""By dotted key, the earlier value and the new one."""

# These change how a run is paced, split up or watched, and not what a step computes.
_MAY_CHANGE = re.compile(
    r"eval\..*|sampling\.(batch_size|compile|engine|vllm\..*)|model\.(base|device)|teacher\.base"
    r"|turns\.(timeout|thread_safe|sandbox\..*)"
    r"|data\.(mix\.\d+\.)?(decimal_comma|prefill|columns\.prompt)"  # the rows' fingerprint is checked
    r"|training\.(output_dir|max_steps|save_steps|save_total_limit|eval_steps|report_to|on_reward_error"
    r"|gradient_accumulation_steps|activation_checkpointing|positions_per_pass|gather_for_rollouts|merge_for_rollouts"
    r"|extra\.(logging_steps|hub_token)|allow_changed_data|metric_for_best_model|greater_is_better"
    r"|load_best_model_at_end)"
    r"|rewards\.\d+\.(timeout|thread_safe|options\.(workers|memory_mb|processes|output_mb|sandbox|batch_size|device|truncate))"
)
# A script passes objects, and these keys only say where they could be found again.
_WHERE_FOUND = re.compile(r"(model|teacher)\.name|data\.(eval|prefill)|rewards\.\d+\.(name|options\..*)")
_ANSWERING = re.compile(r"turns\.(respond|tools|environment).*")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key in ("rewards", "data.mix", "turns.tools") and isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    elif value is not None and not (value is False and key.endswith(".prefill")):  # both give the same rows
        yield key, value


def dotted_keys(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored recipe's settings by dotted key."""
    from_script = is_from_script(recipe)
    keys = {key: value for key, value in _flat(recipe) if not (from_script and _WHERE_FOUND.fullmatch(key))}
    if from_script:  # only the function's own name counts, and not its file
        keys |= {key: str(value).rpartition(":")[2] for key, value in keys.items() if _ANSWERING.fullmatch(key)}
    # A secret says who pays for a call, and not what it computes.
    return {key: value for key, value in keys.items() if not is_reference_to_secret(key, value)}


def has_moved(old: Any, new: Any, may_be_copy: bool = False) -> bool:
    """Tells whether two values of a key name one input, before and after a move."""
    if not ((before := split_path(old)) and (now := split_path(new))):
        return False
    is_gone = not exists(before[0])  # noqa: PTH110
    return (before[0].name, before[1]) == (now[0].name, now[1]) and (may_be_copy or is_gone)


def changed_keys(stored: Mapping[str, Any], recipe: Mapping[str, Any], inputs: Mapping[str, Any]) -> Changes:
    """Compares two recipes key by key.

    An input may be somewhere else now, if the run's `inputs` know it by content, or if it is gone from where it was.
    """
    old, new = dotted_keys(stored), dotted_keys(recipe)

    def is_same(key: str) -> bool:
        if re.sub(r"^(model|teacher)\.revision", r"\1.name", key) in inputs.get("models", ()):
            return True
        if is_unrecorded(key, stored, recipe):
            return True
        if key == "model.name":  # its adapter knows the base, and a frozen reference would change unseen
            return has_moved(old.get(key), new.get(key)) and bool(recipe["lora"] or not old.get("objective.kl_weight"))
        before, now = (str(each.get(key)).partition(":")[0] for each in (old, new))
        is_copy = before in inputs.get("files", ()) and inputs["files"][before] == checksum(Path(now))
        return has_moved(old.get(key), new.get(key), is_copy or (key.startswith("data.") and "data" in inputs))

    pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    return {key: (before, now) for key, (before, now) in pairs.items() if before != now and not is_same(key)}


def describe(changes: Changes) -> list[str]:
    return [f"{key}: {before!r} -> {now!r}" for key, (before, now) in changes.items()]


def allowed_changes(
    stored: Mapping[str, Any], recipe: Mapping[str, Any], inputs: Mapping[str, Any], folder: Path
) -> list[str]:
    """Describes each key that a resume changes. Refuses those that would make it another run."""
    changes = changed_keys(stored, recipe, inputs)
    if refused := {key: values for key, values in changes.items() if not _MAY_CHANGE.fullmatch(key)}:
        raise UserError(
            f"The recipe differs from the one that {folder} was started with: {'; '.join(describe(refused))}. "
            f"Restore these keys, or go on in another folder with {RESUME_FROM}."
        )
    return [f"a changed key, {line}" for line in describe(changes)]
