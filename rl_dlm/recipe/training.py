"""The recipe's `training` section."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_dlm.errors import suggest
from rl_dlm.section import Section
from rl_dlm.user_functions import from_environment

ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
# The keys of `TrainingArguments` that take effect here, and that no key of the recipe decides.
EXTRA_KEYS = {
    *("adam_beta1", "adam_epsilon", "optim", "optim_args", "optim_target_modules", "lr_scheduler_kwargs"),
    *("ddp_timeout", "ddp_backend", "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"),
    *("ddp_static_graph", "tf32", "full_determinism", "activation_checkpointing_kwargs"),
    *("gradient_checkpointing_kwargs", "run_name", "project", "hub_private_repo", "hub_token"),
    *("trackio_space_id", "trackio_bucket_id", "trackio_static_space_id", "log_level", "log_level_replica"),
    *("log_on_each_node", "logging_strategy", "logging_steps", "logging_first_step", "save_strategy", "eval_delay"),
}


class TrainingConfig(Section):
    output_dir: str = "runs/default"
    seed: int = Field(0, ge=0, lt=2**32)
    max_steps: PositiveInt = 100
    """Optimiser updates."""
    prompts_per_step: PositiveInt = 16
    """The prompts in a batch, across all processes."""
    gradient_accumulation_steps: PositiveInt = 1
    """The fewest micro-batches that each process splits its shard of a step into. The update stays the same."""
    batches_ahead: int = Field(0, ge=0, le=8)
    """For RL: grade so many later batches during the update, and with vLLM also sample them."""
    learning_rate: float = Field(1e-5, ge=0)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    weight_decay: float = Field(0.0, ge=0)
    adam_beta2: float = Field(0.99, gt=0, lt=1)
    max_grad_norm: float = Field(1.0, ge=0)
    """0 switches clipping off."""
    activation_checkpointing: bool = False
    positions_per_pass: PositiveInt = 8192
    """An update runs in micro-batches of whole completions with at most this many positions. It bounds memory."""
    save_steps: PositiveInt = 100
    save_total_limit: PositiveInt | None = None
    eval_steps: PositiveInt | None = None
    """Evaluate this often, besides at the start and the end."""
    metric_for_best_model: str | None = Field(None, min_length=1)
    """A held-out metric, such as `accuracy`. The step with its best value is saved, and that checkpoint is kept."""
    greater_is_better: bool | None = None
    """By default true, unless the metric's name ends in `loss`."""
    load_best_model_at_end: bool = False
    """Make the best checkpoint's weights the final ones."""
    report_to: list[str] = []
    on_reward_error: Literal["stop", "skip"] = "stop"
    """`stop` saves a checkpoint and ends the run; `skip` leaves the sample out and counts it."""
    allow_changed_data: bool = False
    """Let a resume go on although the training rows are not those that the run has trained on."""
    deepspeed: str | None = None
    """`zero1`, `zero2`, `zero3`, or the path of a DeepSpeed JSON file."""
    offload_optimizer: bool = False
    """Keep the optimiser's state in CPU memory. Needs one of the ZeRO presets."""
    gather_for_rollouts: bool = True
    """Under ZeRO-3: hold the whole model on each device while sampling. Off is slower, and stays sharded."""
    merge_for_rollouts: bool = True
    """With LoRA: sample from a merged copy of the adapted weights. Off is slower, and saves that copy."""
    extra: dict[str, Any] = {}
    """Further keys of transformers' `TrainingArguments`."""

    @field_validator("extra")
    @classmethod
    def _known_keys(cls, extra: dict[str, Any]) -> dict[str, Any]:
        for key in extra:
            if key in TrainingConfig.model_fields:
                raise ValueError(f"{key} is a key of `training` itself. Set training.{key}")
            if key not in EXTRA_KEYS:
                raise ValueError(f"{key} would have no effect: remove it.{suggest(key, sorted(EXTRA_KEYS))}")
        return extra

    def export_hub_token(self) -> None:
        """Makes `extra.hub_token` the token of this process's requests to the hub."""
        if token := self.extra.get("hub_token"):
            os.environ["HF_TOKEN"] = str(from_environment(token))

    @property
    def schedule(self) -> str:
        """The learning-rate schedule, by its name in transformers."""
        return "constant_with_warmup" if self.lr_scheduler_type == "constant" else self.lr_scheduler_type

    @property
    def checkpointing_options(self) -> dict[str, Any] | None:
        return self.extra.get("activation_checkpointing_kwargs") or self.extra.get("gradient_checkpointing_kwargs")

    @field_validator("report_to", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [] if value in (None, "none") else [value] if isinstance(value, str) else value

    @field_validator("output_dir", "deepspeed", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if self.load_best_model_at_end and not self.metric_for_best_model:
            raise ValueError("load_best_model_at_end needs a metric_for_best_model, such as reward or accuracy")
        if self.load_best_model_at_end and self.extra.get("save_strategy") == "no":
            raise ValueError("load_best_model_at_end needs checkpoints: remove save_strategy")
        return self

    @model_validator(mode="after")
    def _check_deepspeed(self) -> Self:
        name = self.deepspeed
        if name is not None and name not in ZERO_STAGES and not name.endswith(".json"):
            raise ValueError(f"deepspeed is {name!r}, which is no preset or .json file.{suggest(name, ZERO_STAGES)}")
        if self.offload_optimizer and name not in ZERO_STAGES:
            raise ValueError("offload_optimizer needs deepspeed: zero1, zero2 or zero3. A JSON file sets it itself")
        if not self.gather_for_rollouts and name is None:
            raise ValueError("gather_for_rollouts: false needs deepspeed: zero3")
        return self
