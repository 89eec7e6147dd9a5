"""Turns our settings into the `TrainingArguments` that callbacks and schedulers read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from rl_dlm.errors import UserError
from rl_dlm.section import suggest
from rl_dlm.training import ranks
from rl_dlm.training.config import ZERO_STAGES, TrainerConfig, TrainingConfig
from rl_dlm.training.process_group import joining
from rl_dlm.training.trl_names import HONOURED

PASSED_ON = (
    "output_dir",
    "seed",
    "max_steps",
    "gradient_accumulation_steps",
    "learning_rate",
    "warmup_steps",
    "weight_decay",
    "adam_beta2",
    "max_grad_norm",
    "activation_checkpointing",
    "save_steps",
    "greater_is_better",
    "report_to",
)
# Whoever sets one of these expects another run than the recipe's, so they are refused and not just warned of.
TAKEN_OVER = (
    "num_train_epochs",
    "per_device_eval_batch_size",
    "eval_on_start",
    "gradient_checkpointing",
    "resume_from_checkpoint",
    "save_only_model",
    "use_cpu",
    "bf16",
    "fp16",
    "fsdp",
)
DEFAULTS: dict[str, Any] = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
TIMEOUT, LONGEST_TIMEOUT = 1800, 10**9  # seconds; much more overflows torch's clocks


@dataclass
class RunArguments(TrainingArguments):
    """`TrainingArguments` with the same names under every supported transformers, and the run's real device."""

    # transformers has these two from 5.23.
    activation_checkpointing: bool = False
    activation_checkpointing_kwargs: dict[str, Any] | str | None = None

    @property
    def device(self) -> torch.device:
        default = super().device  # for a lone process on any GPU, this is cuda:0
        return self.distributed_state.device if default.type == "cuda" else default


class _UnplacedArguments(RunArguments):
    device = torch.device("cpu")  # it is reading the real property that joins a launcher's group
    world_size = 1


def deepspeed_config(config: TrainingConfig) -> dict[str, Any] | None:
    """Returns DeepSpeed's settings, from a preset or the user's file, if the recipe asks for it."""
    if config.deepspeed is None:
        return None
    if find_spec("deepspeed") is None:
        raise UserError("training.deepspeed is set, but DeepSpeed is not installed. Run: pip install '.[deepspeed]'")
    automatic = (
        "gradient_clipping",
        "gradient_accumulation_steps",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    )
    base: dict[str, Any] = {"bf16": {"enabled": "auto"}, **dict.fromkeys(automatic, "auto")}
    if config.deepspeed in ZERO_STAGES:
        zero: dict[str, Any] = {"stage": ZERO_STAGES[config.deepspeed]}
        if config.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu"}
            base["zero_force_ds_cpu_optimizer"] = False  # torch's AdamW needs no compiler
        # The default buckets take 2 GB each, which is more than a LoRA run's whole optimiser.
        zero |= {"reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
        return base | {"zero_optimization": zero}
    try:
        own = json.loads(Path(config.deepspeed).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"training.deepspeed: cannot read {config.deepspeed}: {error}") from None
    if not isinstance(own, dict):
        raise UserError(f"training.deepspeed: {config.deepspeed} must hold a JSON object.")
    if not config.gather_for_rollouts and own.get("zero_optimization", {}).get("stage") != 3:
        raise UserError(f"training.gather_for_rollouts: false needs ZeRO stage 3, which {config.deepspeed} is not.")
    return base | own


def _check_extra(extra: dict[str, Any], decided: dict[str, Any]) -> None:
    known = {field.name for field in fields(RunArguments)}
    for key in extra:
        if key in TrainingConfig.model_fields:
            raise UserError(f"training.extra.{key} is one of our own keys. Set training.{key}.")
        if key in decided or key in TAKEN_OVER:
            raise UserError(f"training.extra.{key} cannot be set: rl-dlm decides it from the recipe. Remove it.")
        if key not in known:
            raise UserError(f"training.extra.{key} is not a TrainingArguments key.{suggest(key, known)}")


def _without_effect(config: TrainingConfig, deepspeed: dict[str, Any] | None) -> list[str]:
    """Lists the keys of `extra` that change nothing in this run."""
    unread: list[str] = []
    if config.lr_scheduler_type == "constant" or "scheduler" in (deepspeed or {}):
        unread += ["lr_scheduler_kwargs"]
    if deepspeed is not None:
        unread += ["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"]
    if "optimizer" in (deepspeed or {}):
        unread += ["optim", "optim_args", "optim_target_modules"]
    return [key for key in config.extra if key in unread or not HONOURED.fullmatch(key)]


def _timeout(config: TrainerConfig) -> float:
    """Returns the seconds that a rank waits for the others. By default that outlasts a rank's retries on vLLM."""
    samplings = (config.sampling, config.eval.sampling_over(config.sampling))
    servers = [sampling.vllm for sampling in samplings if sampling.engine == "vllm"]
    # A failed attempt also waits for the requests that began just before its first one timed out.
    retrying = max((2 * s.timeout * (s.retries + 1) + s.pause * (2**s.retries - 1) for s in servers), default=0)
    seconds = config.extra.get("ddp_timeout", min(TIMEOUT + retrying, LONGEST_TIMEOUT))
    if not isinstance(seconds, int | float) or not 0 < seconds <= LONGEST_TIMEOUT:
        raise UserError(
            f"training.extra.ddp_timeout is {seconds!r}. Give a number of seconds above 0, up to {LONGEST_TIMEOUT:,}."
        )
    if "ddp_timeout" in config.extra and seconds <= retrying:
        ranks.warn(
            f"training.extra.ddp_timeout is {seconds:g} s, but a rank may retry vLLM for {retrying:g} s, and the "
            "others would give up on it first. Remove the key, or lower sampling.vllm.timeout or retries."
        )
    return seconds


def _checked_values(config: TrainerConfig, evaluates: bool) -> dict[str, Any]:
    """Returns the keywords of `TrainingArguments` that depend on the recipe alone."""
    deepspeed, schedule = deepspeed_config(config), config.lr_scheduler_type
    decided = {key: getattr(config, key) for key in PASSED_ON} | {
        "lr_scheduler_type": "constant_with_warmup" if schedule == "constant" else schedule,
        "deepspeed": deepspeed,
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": config.eval_steps or config.max_steps,
        "metric_for_best_model": config.metric_for_best_model and re.sub("^eval/", "", config.metric_for_best_model),
        "per_device_train_batch_size": 1,
        "ignore_data_skip": True,
        "logging_steps": config.logging_steps or 1,
        "disable_tqdm": True,
    }
    _check_extra(config.extra, decided)
    compiles = config.sampling.compile or config.eval.sampling_over(config.sampling).compile
    if compiles and (deepspeed or {}).get("zero_optimization", {}).get("stage") == 3:
        raise UserError(
            "ZeRO-3 moves the weights for every batch, so they cannot be compiled. Remove sampling.compile."
        )
    if missing := set(config.report_to) - set(get_available_reporting_integrations()):
        raise UserError(f"training.report_to: {', '.join(sorted(missing))} is unknown or not installed. Install it.")
    if ignored := _without_effect(config, deepspeed):
        ranks.warn(f"These keys of training.extra have no effect in this run: {', '.join(ignored)}.")
    extra = DEFAULTS | {key: value for key, value in config.extra.items() if key not in ignored}
    if "gradient_checkpointing_kwargs" in extra:
        extra.setdefault("activation_checkpointing_kwargs", extra.pop("gradient_checkpointing_kwargs"))
    return extra | {"ddp_timeout": _timeout(config)} | decided


@contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UserError(f"training: {error}") from error


def check_arguments(
    config: TrainerConfig, evaluates: bool, dtype: torch.dtype = torch.float32, processes: int = 1
) -> TrainingArguments:
    """Refuses what `training_arguments` would, and returns arguments that have touched no device or process group."""
    values = _checked_values(config, evaluates)
    deepspeed = values.pop("deepspeed")
    values.update(use_cpu=True, tf32=None, bf16=deepspeed is not None and dtype == torch.bfloat16)
    with _as_user_errors():
        arguments = _UnplacedArguments(**values)
        arguments.world_size = processes
        if deepspeed is not None:  # without accelerate's plugin, which would mark the whole process as DeepSpeed's
            arguments.hf_deepspeed_config = HfTrainerDeepSpeedConfig(deepspeed)
            arguments.hf_deepspeed_config.trainer_config_process(arguments)
    return arguments


def training_arguments(
    config: TrainerConfig, device: torch.device, dtype: torch.dtype, evaluates: bool
) -> TrainingArguments:
    """Joins the process group and builds the arguments. Call it before the model loads, so that ZeRO-3 shards it."""
    values, with_deepspeed = _checked_values(config, evaluates), config.deepspeed is not None
    with _as_user_errors(), joining(device, with_deepspeed, values.get("ddp_backend"), values["ddp_timeout"]):
        bf16 = with_deepspeed and dtype == torch.bfloat16
        arguments = RunArguments(**values, bf16=bf16, use_cpu=device.type == "cpu")
    # Given above, it would demand a save at every evaluation. Here only a new best one is saved.
    arguments.load_best_model_at_end = config.load_best_model_at_end
    transformers.logging.set_verbosity(arguments.get_process_log_level())
    return arguments
