"""The recipe's `training` section, and the configs of the two trainers."""

import logging
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rl_dlm.analysis.config import EvalConfig
from rl_dlm.data.config import PromptConfig
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.methods.sections import AnyObjectiveSection
from rl_dlm.models.config import ModelConfig
from rl_dlm.objectives.config import ObjectiveConfig, check_pair
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.section import Section, explain, suggest
from rl_dlm.training.trl_names import MOVED, from_trl, with_given_names

logger = logging.getLogger(__name__)
ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
BEST_KEYS = ("metric_for_best_model", "greater_is_better")


class TrainingConfig(Section):
    output_dir: str = "runs/default"
    seed: int = Field(0, ge=0, lt=2**32)
    max_steps: PositiveInt = 100
    """Optimiser updates."""
    prompts_per_step: PositiveInt = 16
    """Across all processes."""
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
    """Further `transformers.TrainingArguments` keys. Those that have no effect bring a warning."""

    @model_validator(mode="before")
    @classmethod
    def _out_of_extra(cls, given: Any) -> Any:
        """Takes the keys that an earlier release had only in `extra`."""
        if not isinstance(given, dict) or not isinstance(extra := given.get("extra"), dict):
            return given
        moved = {key: extra[key] for key in BEST_KEYS if key in extra and given.get(key) is None}
        return given | moved | {"extra": {key: value for key, value in extra.items() if key not in moved}}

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
        if not self.gather_for_rollouts and name in (None, "zero1", "zero2"):
            raise ValueError("gather_for_rollouts: false needs deepspeed: zero3")
        return self


class TrainerConfig(TrainingConfig, PromptConfig):
    """The `training` keys, the prompt keys of `data`, and the other sections by name."""

    chat: bool | None = False
    """As in TRL, a string is given to the model as it stands, unless this is true."""
    sampling: SamplingConfig = SamplingConfig()
    estimator: EstimatorConfig = EstimatorConfig()
    eval: EvalConfig = EvalConfig()
    logging_steps: PositiveInt | None = None
    """Callbacks and `report_to` get the means of so many steps. metrics.jsonl has every step."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(explain(error, type(self))) from None

    @property
    def choices(self) -> list[Any]:
        """The settings that may name a function of the user's."""
        return [self.sampling.order, self.eval.sampling_over(self.sampling).order, self.estimator.name]

    @model_validator(mode="after")
    def _check_eval(self) -> Self:
        for sampling in (self.sampling, self.eval.sampling_over(self.sampling)):
            needs_gathering = sampling.engine == "vllm" or (sampling.method and not sampling.method.runs_sharded)
            if needs_gathering and not self.gather_for_rollouts:
                raise ValueError("this sampler needs the whole model on each device: remove gather_for_rollouts")
        return self


class SupervisedConfig(TrainerConfig):
    objective: VrpoConfig | AnyObjectiveSection | None = None

    @model_validator(mode="after")
    def _check_supervised(self) -> Self:
        if self.estimator.needs_rollouts or self.estimator.shared:
            raise ValueError(f"estimator: {self.estimator.label} needs sampled groups, and supervised data has none")
        if self.batches_ahead:
            raise ValueError("batches_ahead is for RL, and supervised data needs no sampling or grading: remove it")
        if self.estimator.cache != "exact":
            raise ValueError("estimator.cache scores rollouts as the sampler drew them, and is for RL alone: remove it")
        if self.estimator.any_order:
            raise ValueError("estimator.any_order is for RL, since supervised training always takes any: remove it")
        if self.objective and not self.objective.uses_estimator and self.estimator != EstimatorConfig():
            raise ValueError(f"objective: {self.objective.name} draws its own noise. Remove the `estimator` section")
        return self


class DiffusionGRPOConfig(TrainerConfig):
    """The settings of an RL run. It also takes those arguments of TRL's `GRPOConfig` that mean the same here.

    Unlike TRL's, `gradient_accumulation_steps` splits the batch of `prompts_per_step`, and does not multiply it.
    """

    estimator: EstimatorConfig = Field(EstimatorConfig(), validate_default=True)
    objective: ObjectiveConfig = ObjectiveConfig()
    reward_weights: list[float] | None = None
    """A factor for each of `reward_funcs`."""
    num_train_epochs: PositiveFloat | None = None
    """Sets `max_steps` from the number of rows, unless that is given too."""
    eval_strategy: Literal["no", "steps"] | None = None
    """`no` says that there is no eval_dataset, and `steps` makes `logging_steps` the default of `eval_steps`."""
    bf16: bool | None = None
    """Compute in bfloat16. By default a model that is loaded by name does so on a GPU."""
    model_init_kwargs: dict[str, Any] | None = None
    """The keywords of `load_model`."""

    def __init__(self, folder: str | Path | None = None, /, **given: Any) -> None:
        settings = from_trl(given if folder is None else {"output_dir": folder, **given}, type(self).model_fields)
        try:
            super().__init__(**settings)
        except UserError as error:
            raise UserError(with_given_names(str(error), given)) from None
        if self.gradient_accumulation_steps > 1 and "prompts_per_step" not in given:
            logger.warning(
                "gradient_accumulation_steps splits each update's %d prompts, where TRL's would multiply them. "
                "Set prompts_per_step to choose the batch.",
                self.prompts_per_step,
            )

    def __getattr__(self, name: str) -> Any:
        """Reads a setting by TRL's name."""
        if name in ("use_vllm", "vllm_importance_sampling_correction"):
            return attrgetter(MOVED[name])(self) not in ("builtin", None)
        return attrgetter(MOVED[name])(self) if name in MOVED else super().__getattr__(name)  # type: ignore[misc]

    @property
    def choices(self) -> list[Any]:
        return [*super().choices, self.objective.name, self.objective.advantage]

    @field_validator("estimator")
    @classmethod
    def _for_rl(cls, estimator: EstimatorConfig, info: ValidationInfo) -> EstimatorConfig:
        return estimator.for_rl(info.data["sampling"].cache) if "sampling" in info.data else estimator

    @field_validator("model_init_kwargs")
    @classmethod
    def _keys_of_model(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if not given:
            return None
        given = given | ({"dtype": str(given["dtype"]).removeprefix("torch.")} if "dtype" in given else {})
        if "name" in given:
            raise ValueError("the model's name is the trainer's argument `model`")
        try:
            ModelConfig(name="any", **given)
        except ValidationError as error:
            raise ValueError(explain(error, ModelConfig)) from None
        return given

    @model_validator(mode="after")
    def _check_rl(self) -> Self:
        if self.sampling.temperature == 0:
            raise ValueError(
                "sampling.temperature is 0, so there is nothing to explore and no likelihood. "
                "Raise it; evaluation stays greedy"
            )
        if self.objective.drop_truncated and not self.sampling.stop_at_eos:
            raise ValueError("objective.drop_truncated would drop every completion while sampling.stop_at_eos is false")
        if self.batches_ahead and self.objective.dynamic_sampling:
            raise ValueError("dynamic_sampling needs each round's rewards before the next: remove it, or batches_ahead")
        if self.batches_ahead and self.objective.name in ("spg", "wd1"):
            raise ValueError(
                f"{self.objective.name} has no ratio to correct for a lag: remove batches_ahead, or use grpo"
            )
        self.estimator.check_sampling(self.sampling)
        if self.objective.sampler_correction and self.sampling.method:
            raise ValueError("objective.sampler_correction is for the block sampler and vLLM, and not for a method's")
        check_pair(self.objective, self.estimator)
        if self.sampling.method:
            self.sampling.method.check_rl(self.estimator)
        return self
