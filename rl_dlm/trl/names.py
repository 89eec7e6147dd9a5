"""Translates the arguments of TRL's `GRPOConfig` into ours, and refuses those whose meaning differs."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel

from rl_dlm.errors import UserError
from rl_dlm.recipe.training import EXTRA_KEYS

_SAME_IN_OBJECTIVE = (
    "loss_type",
    "epsilon_high",
    "delta",
    "importance_sampling_level",
    "scale_rewards",
    "top_entropy_quantile",
    "sapo_temperature_pos",
    "sapo_temperature_neg",
    "use_bias_correction_kl",
)
MOVED = {
    "num_generations": "objective.group_size",
    "num_iterations": "objective.updates_per_batch",
    "beta": "objective.kl_weight",
    "epsilon": "objective.clip",
    "mask_truncated_completions": "objective.drop_truncated",
    **{name: f"objective.{name}" for name in _SAME_IN_OBJECTIVE},
    "vllm_importance_sampling_correction": "objective.sampler_correction",
    **{
        f"vllm_importance_sampling_{key}": f"objective.sampler_correction.{key}"
        for key in ("mode", "clip_min", "clip_max")
    },
    "max_completion_length": "sampling.max_new_tokens",
    **{name: f"sampling.{name}" for name in ("temperature", "top_p", "top_k")},
    "max_tool_calling_iterations": "turns.max_turns",
    "use_vllm": "sampling.engine",
    "vllm_server_base_url": "sampling.vllm.url",
    "num_generations_eval": "eval.samples",
    "per_device_eval_batch_size": "eval.sampling.batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "ds3_gather_for_generation": "gather_for_rollouts",
}
# TRL's values that we spell in another way. None stands for our default.
_SPELLINGS: dict[str, list[tuple[Any, Any]]] = {
    "vllm_importance_sampling_correction": [(True, {}), (False, None)],
    "use_vllm": [(True, "vllm"), (False, "builtin")],
    "top_k": [(0, None)],
    "max_steps": [(-1, None)],
    "lr_scheduler_type": [("constant_with_warmup", "constant")],
}
_NONE_IS_NO_LIMIT = ("max_completion_length", "vllm_importance_sampling_clip_max")
# The one value that says what rl-dlm does, and what to do in place of another.
FIXED: dict[str, tuple[Any, str]] = {
    "remove_unused_columns": (False, "Rewards are given every column."),
    "shuffle_dataset": (True, "Each epoch has its own order, which `seed` decides."),
    "disable_dropout": (True, "Dropout is always off in RL."),
    "log_completions": (True, "They are always written to samples.jsonl."),
    "eval_on_start": (True, "A run with an eval_dataset evaluates at its start."),
    "fp16": (False, "Use bf16."),
    "push_to_hub": (False, "Upload the run's `final` folder, or an export of it."),
    "trust_remote_code": (False, "No checkpoint needs its own code here."),
    "repetition_penalty": (1.0, "Use temperature, top_p or top_k."),
    "min_p": (None, "Use top_p or top_k."),
    "sync_ref_model": (False, "The reference stays the policy at step 0."),
    "multi_objective_aggregation": ("sum_then_normalize", "Rewards are summed by reward_weights."),
    "vllm_mode": ("server", "Start a server with `rl-dlm serve`."),
    "entropy_coef": (0.0, "An entropy bonus is three lines as your own loss: see docs/extending.md."),
}
_BATCH = (
    "Set prompts_per_step, the prompts of one update on all processes. TRL's is per_device_train_batch_size * "
    "processes * gradient_accumulation_steps / num_generations. Here accumulation splits that batch, and does not "
    "multiply it."
)
# By a pattern of names.
REFUSED = {
    "per_device_train_batch_size|generation_batch_size|steps_per_generation": _BATCH,
    "auto_find_batch_size": "Lower positions_per_pass, which bounds memory and does not change the update.",
    "max_prompt_length": "Set max_prompt_tokens. Longer prompts are dropped and counted, and never cut.",
    "warmup_ratio": "Set warmup_steps.",
    "data_seed": "Set seed.",
    "logging_dir": "TensorBoard's events go to tensorboard/ in output_dir.",
    "resume_from_checkpoint": "Pass it to train().",
    "use_cpu": "Set model_init_kwargs={'device': 'cpu'}.",
    "fsdp.*|parallelism_config": "Set deepspeed='zero3'.",
    "torch_compile.*": "Set sampling={'compile': True}.",
    "generation_kwargs|cache_implementation|(use_)?transformers_.*": "Set the keys of `sampling`.",
    "use_adaptive_entropy|entropy_.*|vespo_.*|off_policy_mask_threshold": "Write your own loss: docs/extending.md.",
    "vllm_.*": "Give such settings to `rl-dlm serve`, and its address as vllm_server_base_url.",
    "ref_model_.*": FIXED["sync_ref_model"][1],
    "hub_.*": FIXED["push_to_hub"][1],
    "num_completions_to_print|log_(completions_hub_repo|unique_prompts)": "Read samples.jsonl in output_dir.",
    "use_liger_kernel|liger_kernel_config|cast_lm_head_to_fp32": "Remove it: logits are made in slices, in float32.",
    "dataloader_.*|pad_to_multiple_of|train_sampling_strategy|length_column_name|ignore_data_skip": (
        "Remove it: there is no data loader."
    ),
    "eval_(accumulation_steps|do_.*|use_.*)|.*_full_eval|batch_eval_metrics|include_.*|prediction_loss_only|do_.*": (
        "Remove it: an evaluation samples and grades the eval_dataset, with the keys of `eval`."
    ),
    "label_.*|neftune_noise_alpha|router_aux_loss_coef|average_tokens_across_devices": (
        "Remove it: the loss is the objective's alone, over the global batch."
    ),
    "save_only_model|save_on_each_node|enable_jit_checkpoint|restore_callback_states_.*": (
        "Remove it: checkpoints are whole, also on SIGTERM, and they hold the patience of early stopping."
    ),
    "accelerator_config|debug|disable_tqdm|local_rank|logging_nan_inf_filter|skip_memory_metrics|use_cache"
    "|torch_empty_cache_steps|log_multimodal": "Remove it: it is for transformers' Trainer, and the loop here is ours.",
}


def _put(settings: dict[str, Any], path: str, value: Any, name: str) -> None:
    """Sets a dotted key, in copies of the sections on its way."""
    *sections, last = path.split(".")
    for key in sections:
        section = settings.get(key) or {}
        if isinstance(section, BaseModel):
            section = section.model_dump(exclude_unset=True)
        settings[key] = settings = dict(section) if isinstance(section, Mapping) else {"name": section}
    if settings.setdefault(last, value) != value:
        raise UserError(f"{name} and {path} are the same setting, and their values differ. Keep one.")


def _refusal(name: str, known: Collection[str]) -> UserError | None:
    """Words the error for an argument that we do not take. None leaves that to the config, which knows its sections."""
    for pattern, advice in REFUSED.items():
        if re.fullmatch(pattern, name):
            return UserError(f"{name} has no counterpart with TRL's meaning. {advice}")
    if close := get_close_matches(name, [*known, *MOVED], n=1, cutoff=0.85):
        return UserError(f"{name}: unknown key. Did you mean {close[0]!r}?")
    return None


def _respelt(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(settings)
    for name in given.keys() & _SPELLINGS.keys():
        given[name] = next((ours for theirs, ours in _SPELLINGS[name] if given[name] == theirs), given[name])
        if given[name] is None:
            del given[name]
    if isinstance(rounds := given.get("max_tool_calling_iterations"), int):
        given["max_tool_calling_iterations"] = rounds + 1  # each round of calls lies between two turns
    if "max_steps" in given:
        given.pop("num_train_epochs", None)  # as in TRL
    if given.get("eval_strategy") == "steps" and not given.get("eval_steps"):
        given["eval_steps"] = given.get("logging_steps")
    return given


def from_trl(settings: Mapping[str, Any], known: Collection[str], moved: Mapping[str, str]) -> dict[str, Any]:
    """Returns the settings under our names. The config has the `known` ones itself, and the `moved` in a section."""
    given = _respelt(settings)
    ours = {name: value for name, value in given.items() if name in known}
    corrects = settings.get("vllm_importance_sampling_correction") is not False
    # A section's own switch comes before its keys.
    for name in sorted(given.keys() - ours.keys(), key=lambda name: moved.get(name, "").count(".")):
        value = given[name]
        if name.startswith("vllm_importance_sampling") and not corrects:
            raise UserError(f"{name} has no effect while vllm_importance_sampling_correction is False. Remove it.")
        if name in moved:
            if value is not None or name in _NONE_IS_NO_LIMIT:
                _put(ours, moved[name], value, name)
        elif name in FIXED:
            if value != FIXED[name][0]:
                raise UserError(f"{name} can only be {FIXED[name][0]!r}. {FIXED[name][1]}")
        elif name in EXTRA_KEYS:
            if value == "epoch":
                raise UserError(f"{name} cannot be 'epoch', since callbacks see a run as one epoch. Use 'steps'.")
            _put(ours, f"extra.{name}", value, name)
        elif error := _refusal(name, known):
            raise error
        else:
            ours[name] = value
    return ours
