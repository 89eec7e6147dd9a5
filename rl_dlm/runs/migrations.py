"""Reads what earlier formats stored as today's, and keeps a stored run's meaning when the defaults change.

Formats 1 and 2 differ from 3 in their recipes and in their files of batches. A model's diffusion.json has had one
format.
"""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from rl_dlm.data.config import SourceConfig
from rl_dlm.estimators.config import BLOCK_ELBO, ESTIMATORS, PAIR_OPTIONS
from rl_dlm.methods.table import OBJECTIVES
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.runs.layout import EVAL_ROWS, FINAL, SCRIPT, is_from_script, is_rl

Tree = dict[str, Any]
Reader = Callable[[str], Tree | None]
"""Loads a checkpoint's file by name, or returns None if there is none."""

# By section, the keys whose default has differed between releases.
CHANGED_DEFAULTS = {
    "data": ("prefill",),
    "sampling": ("order",),
    "estimator": ("cache", "any_order", "shared"),
}
# By section, the keys that an older recipe lacks, with what its run did without them.
ADDED_KEYS: dict[str, Tree] = {
    "sampling": {"compile": False, "order_temperature": 0.1},
    "estimator": {"cache": "exact"},
    "training": {"allow_changed_data": False, "batches_ahead": 0, "load_best_model_at_end": False},
}
REWARD_MODEL_DEFAULTS = {"label": 0, "chat": False, "add_special_tokens": False}
ADDED_TO_RL = {
    "dynamic_sampling": False,
    "max_sampling_rounds": 10,
    "sapo_temperature_pos": 1.0,
    "sapo_temperature_neg": 1.05,
    "top_entropy_quantile": 1.0,
}
ADDED_TO_METHODS = {kind.model_fields["name"].default: kind.added_keys for kind in OBJECTIVES}
# The keys of training.extra that took effect. Format 2 stored any other too, and ignored it.
_EFFECTIVE_EXTRA = re.compile(
    r"adam_.*|optim.*|lr_scheduler_kwargs|ddp_.*|tf32|full_determinism|.*_checkpointing_kwargs|run_name|project"
    r"|trackio_.*|hub_private_repo|log_level.*|log_on_each_node|logging_(strategy|steps|first_step)|save_strategy"
    r"|eval_delay"
)


def _is_whole(recipe: Mapping[str, Any]) -> bool:
    """Tells whether a recipe has the keys that every release has stored. A user may have edited it."""
    keys = {"sampling": {"order", "temperature"}, "estimator": {"name", "shared", "options"}, "eval": {"sampling"}}
    return all(isinstance(recipe.get(name), dict) and keys[name] <= recipe[name].keys() for name in keys)


def _from_trainer_config(recipe: Tree, folder: Path) -> Tree:
    """Rewrites the recipe of a run from Python, which held the trainer's whole config under `training`."""
    training = recipe["training"]
    sections = {name: training.pop(name) for name in ("sampling", "estimator", "objective", "eval")}
    data = {key: training.pop(key) for key in ("chat", "max_prompt_tokens", "overlong")}
    if (folder / EVAL_ROWS).exists():
        data |= {"eval": str(folder / EVAL_ROWS), "prefill": True}
    if steps := training.pop("logging_steps", None):
        training["extra"]["logging_steps"] = steps
    for key in ("reward_weights", "num_train_epochs", "eval_strategy", "bf16", "model_init_kwargs"):
        training.pop(key, None)  # the other keys and sections say what came of these
    data = SourceConfig(train=SCRIPT).model_dump() | {"mix": []} | data
    return {"model": {"name": str(folder / FINAL)}} | recipe | sections | {"data": data}


def upgraded(stored: Tree, folder: Path) -> Tree:
    """Returns the recipe that is stored in this run folder as today's format has it."""
    recipe = deepcopy(stored)
    if isinstance(recipe.get("training"), dict) and "sampling" in recipe["training"]:
        recipe = _from_trainer_config(recipe, folder)
    if _is_whole(recipe) and isinstance(objective := recipe.get("objective"), dict):
        recipe["objective"] = ADDED_TO_METHODS.get(str(objective.get("name")), {}) | objective
    if not _is_whole(recipe) or "any_order" in recipe["estimator"]:
        return recipe
    for name, added in ADDED_KEYS.items():
        recipe[name] = added | recipe.get(name, {})
    for source in (data := recipe.get("data") or {}).get("mix") or [data]:
        source["prefill"] = bool(source.get("prefill"))  # a closing assistant message was taken off by default
    for reward in recipe.get("rewards") or ():
        if isinstance(reward, dict) and reward["name"] == "reward_model":
            given = {key: value for key, value in reward["options"].items() if value is not None}
            reward["options"] = REWARD_MODEL_DEFAULTS | given
    if is_rl(recipe):
        recipe["objective"] = ADDED_TO_RL | recipe["objective"]
    kind = ESTIMATORS.get(recipe["estimator"]["name"])
    recipe["estimator"]["any_order"] = is_rl(recipe) and kind is not None and kind.quantity == BLOCK_ELBO
    recipe["eval"]["sampling"].setdefault("temperature", recipe["sampling"]["temperature"])
    training, extra = recipe["training"], recipe["training"].get("extra", {})
    training |= {key: extra[key] for key in ("metric_for_best_model", "greater_is_better") if key in extra}
    training["extra"] = {key: value for key, value in extra.items() if _EFFECTIVE_EXTRA.fullmatch(key)}
    return recipe


def is_unrecorded(key: str, stored: Mapping[str, Any], recipe: Mapping[str, Any]) -> bool:
    """Tells whether a stored recipe left out what this dotted key now says, so that the two cannot be compared."""
    section, _, name = key.partition(".")
    if is_from_script(stored) and section in ("model", "lora", "rewards"):
        # These were not always described. A model that no folder holds is still described by its name alone.
        return not stored.get(section) or (
            section == "model" and None in (stored[section].get(name), recipe[section].get(name))
        )
    # A checkpoint with unknown code must state the shift that format 1 took for granted.
    return key == "model.logit_shift" and stored["model"].get(name) is None and recipe["model"][name]


def stored_defaults(given: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Tree]:
    """Returns, by section, a run's own values of the keys whose default has changed and that are not `given`."""
    if stored is None or not _is_whole(stored):
        return {}
    kept = {
        name: {key: stored[name][key] for key in keys if key in stored[name] and key not in given.get(name, {})}
        for name, keys in CHANGED_DEFAULTS.items()
    }
    estimator, name, options = given.get("estimator", {}), stored["estimator"]["name"], stored["estimator"]["options"]
    if name != estimator.get("name", "full_block"):
        kept["estimator"] = {}  # it could not take them, and the resume is refused for its name
    elif "name" not in estimator and all(
        value in (options.get(key), PAIR_OPTIONS.get(key)) for key, value in estimator.get("options", {}).items()
    ):
        kept["estimator"] |= {"name": name, "options": options}  # with a name, the default's options are not added
    if given.get("data", {}).get("mix"):
        kept["data"] = {}
    if given.get("sampling", {}).get("cache", "exact") != stored["sampling"].get("cache", "exact"):
        kept["estimator"].pop("cache", None)  # a fork's follows its sampler's
    if "temperature" in (sampling := stored["eval"]["sampling"]):
        kept["eval"] = {
            "sampling": {"temperature": sampling["temperature"]} | given.get("eval", {}).get("sampling", {})
        }
    return kept


def stored_options(stored: Mapping[str, Any] | None, index: int) -> Tree:
    """Returns those options of a run's reward model that were once the defaults."""
    rewards = (stored or {}).get("rewards") or []
    options = rewards[index]["options"] if index < len(rewards) and rewards[index]["name"] == "reward_model" else {}
    return {key: value for key, value in REWARD_MODEL_DEFAULTS.items() if options.get(key) == value}


def _turn_of_sample(sample: Tree) -> Tree:
    """Makes a turn of a sample in rollouts.pt, which held only what the remaining updates read."""
    if "continuous" in sample:  # format 1 had two slots for a method's state, and a view for each state of a path
        state = {
            name: value
            for name, value in zip(("prefix", "path"), sample["continuous"], strict=True)
            if value is not None
        }
        sample = sample | {"views": [view for *view, step in sample["views"] if not step], "method_state": state}
    prompt_length, block_size, canvas_end = sample["layout"]
    prompt, ids = sample["tokens"][:prompt_length], sample["tokens"][prompt_length:]
    log_probs, high_entropy = sample.get("by_token", (None, None))
    log_probs, steps = log_probs or [0.0] * len(ids), [0] * len(ids)
    rollout = Rollout(prompt, ids, "", False, ids, steps, log_probs, block_size, canvas_end - prompt_length, passes=1)
    states = sample.get("view_states") or [{}] * len(sample["views"])
    return {
        "rollout": vars(rollout),
        "method_state": sample["method_state"],
        "cache": sample.get("cache", "exact"),
        "views": [[*view, state] for view, state in zip(sample["views"], states, strict=True)],
        "advantages": [sample["advantage"]] * len(ids),
        "is_trained": True,
        "high_entropy": high_entropy,
        **dict(zip(("old", "reference"), sample["scores"], strict=True)),
    }


def _episodes_ahead(group: Tree) -> list[Tree]:
    """Makes episodes of a group in ahead-RANK.pt. It held no plans, which follow from the rollouts."""
    turns = zip(group["rollouts"], group["method_states"], group["old"], strict=True)
    episodes: list[Tree] = [{"turns": [{"rollout": r, "method_state": state, "old": old}]} for r, state, old in turns]
    for episode, grades in zip(episodes, group["grades"] or (), strict=False):
        episode.update(zip(("reward", "rewards", "correct", "note", "extras"), grades, strict=True))
    return episodes


def earlier_batches(read: Reader, rank: int, current: int) -> Tree | None:
    """Reads one rank's batches from a checkpoint of format 1 or 2. `current` is the number of the batch in training."""
    batches, files = list[Tree](), 0
    if stored := read(f"rollouts-{rank}.pt" if rank else "rollouts.pt"):
        files, count = stored.get("files", 1), stored["count"]
        groups = [[{"turns": [_turn_of_sample(sample)]} for sample in group] for group in stored["groups"]]
        # An older file has the one count that its loss averages over. As both counts, it gives that same average.
        batches.append({"number": current, "counts": [count, stored.get("tokens", count)], "groups": groups})
    if stored := read(f"ahead-{rank}.pt"):
        files = stored["files"]
        for batch in stored["batches"]:
            logs = batch["logs"] if all(group["grades"] for group in batch["groups"]) else None
            groups = list(map(_episodes_ahead, batch["groups"]))
            batches.append({"number": batch["about"][0], "gaps": batch["gaps"], "reward_logs": logs, "groups": groups})
    for batch in batches:
        batch["groups"] = {rank + index * files: group for index, group in enumerate(batch["groups"])}
    return {"files": files, "batches": batches} if files else None
