"""Shows a recipe as `TrainingArguments`, for the code of transformers that takes nothing else.

That is the callbacks, the integration with DeepSpeed, and the optimisers other than AdamW.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from rl_dlm.distributed import ranks
from rl_dlm.distributed.process_group import joining
from rl_dlm.errors import UserError
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.zero_config import deepspeed_config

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
    "report_to",
)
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


class UnplacedArguments(RunArguments):
    """These arguments touch no device and join no process group."""

    device = torch.device("cpu")  # it is reading the real property that joins a launcher's group
    world_size = 1


def _timeout(recipe: Recipe) -> float:
    """Returns the seconds that a rank waits for the others. By default that outlasts a sampler's retries."""
    extra, retrying = recipe.training.extra, max(sampling.section.retry_seconds for sampling in recipe.samplings)
    seconds = extra.get("ddp_timeout", min(TIMEOUT + retrying, LONGEST_TIMEOUT))
    if not isinstance(seconds, int | float) or not 0 < seconds <= LONGEST_TIMEOUT:
        raise UserError(
            f"training.extra.ddp_timeout is {seconds!r}. Give a number of seconds above 0, up to {LONGEST_TIMEOUT:,}."
        )
    if "ddp_timeout" in extra and seconds <= retrying:
        ranks.warn(
            f"training.extra.ddp_timeout is {seconds:g} s, but a rank may retry vLLM for {retrying:g} s, and the "
            "others would give up on it first. Remove the key, or lower sampling.vllm.timeout or retries."
        )
    return seconds


def _greater_is_better(config: TrainingConfig) -> bool | None:
    """Returns None to leave it to transformers, which takes only a loss to be better when lower."""
    if config.greater_is_better is None and (config.metric_for_best_model or "").endswith("divergence"):
        return False
    return config.greater_is_better


def _keywords(recipe: Recipe, evaluates: bool) -> dict[str, Any]:
    """Returns the keywords of `TrainingArguments` that depend on the recipe alone."""
    config = recipe.training
    if missing := {name for name in config.report_to if name not in get_available_reporting_integrations()}:
        raise UserError(f"training.report_to: {', '.join(sorted(missing))} is unknown or not installed. Install it.")
    if config.lr_scheduler_type == "constant" and "lr_scheduler_kwargs" in config.extra:
        ranks.warn("training.extra.lr_scheduler_kwargs has no effect on a constant rate.")
    return {
        "logging_steps": 1,
        **{
            key: value
            for key, value in config.extra.items()
            if key not in ("gradient_checkpointing_kwargs", "hub_token")
        },
        **{key: getattr(config, key) for key in PASSED_ON},
        "activation_checkpointing_kwargs": config.checkpointing_options,
        "lr_scheduler_type": config.schedule,
        "deepspeed": deepspeed_config(recipe),
        "ddp_timeout": _timeout(recipe),
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": config.eval_steps or config.max_steps,
        "metric_for_best_model": config.metric_for_best_model and config.metric_for_best_model.removeprefix("eval/"),
        "greater_is_better": _greater_is_better(config),
        "per_device_train_batch_size": 1,
        "ignore_data_skip": True,
        "disable_tqdm": True,
    }


@contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UserError(f"training: {error}") from error


def check_arguments(
    recipe: Recipe, evaluates: bool, dtype: torch.dtype = torch.float32, processes: int = 1
) -> TrainingArguments:
    """Refuses what `training_arguments` would, and returns arguments that have touched no device or process group."""
    values = _keywords(recipe, evaluates)
    deepspeed = values.pop("deepspeed")
    values.update(use_cpu=True, tf32=None, bf16=deepspeed is not None and dtype == torch.bfloat16)
    with _as_user_errors():
        arguments = UnplacedArguments(**values)
        arguments.world_size = processes
        if deepspeed is not None:  # without accelerate's plugin, which would mark the whole process as DeepSpeed's
            arguments.hf_deepspeed_config = HfTrainerDeepSpeedConfig(deepspeed)
            arguments.hf_deepspeed_config.trainer_config_process(arguments)
    return arguments


def training_arguments(recipe: Recipe, device: torch.device, dtype: torch.dtype, evaluates: bool) -> TrainingArguments:
    """Joins the process group and builds the arguments. Call it before the model loads, so that ZeRO-3 shards it."""
    values, with_deepspeed = _keywords(recipe, evaluates), recipe.training.deepspeed is not None
    with _as_user_errors(), joining(device, with_deepspeed, values.get("ddp_backend"), values["ddp_timeout"]):
        bf16 = with_deepspeed and dtype == torch.bfloat16
        arguments = RunArguments(**values, bf16=bf16, use_cpu=device.type == "cpu")
    # Given above, it would demand a save at every evaluation. Here only a new best one is saved.
    arguments.load_best_model_at_end = recipe.training.load_best_model_at_end
    transformers.logging.set_verbosity(arguments.get_process_log_level())
    return arguments
