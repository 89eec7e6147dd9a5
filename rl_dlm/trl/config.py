"""The config of the Python trainer, which takes TRL's names and builds a recipe."""

import logging
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, ValidationError, field_validator

from rl_dlm.data.config import DrawingConfig, PromptConfig
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.models.config import LoraSettings, ModelConfig
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.evaluation import EvalConfig
from rl_dlm.recipe.resolve import resolve
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.runs.layout import SCRIPT
from rl_dlm.section import by_name, explain, validated
from rl_dlm.trl.names import MOVED, from_trl

logger = logging.getLogger(__name__)


class DiffusionGRPOConfig(TrainingConfig, PromptConfig, DrawingConfig):
    """Holds the `training` keys, the prompt and task keys of `data`, and the other sections of an RL recipe by name.

    It also takes those arguments of TRL's `GRPOConfig` that mean the same here. Unlike TRL's,
    `gradient_accumulation_steps` splits the batch of `prompts_per_step`, and does not multiply it.
    """

    moved: ClassVar[Mapping[str, str]] = MOVED
    """TRL's arguments that are keys of a section here."""

    chat: bool | None = False
    """As in TRL, a string is given to the model as it stands, unless this is true."""
    teacher: ModelConfig | None = None
    sampling: SamplingConfig = SamplingConfig()
    turns: dict[str, Any] = {}
    """Keys of the `turns` section. The trainer's `tools` and `environment_factory` join them."""
    estimator: EstimatorConfig = EstimatorConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    eval: EvalConfig = EvalConfig()
    logging_steps: PositiveInt | None = None
    """Callbacks and `report_to` get the means of so many steps. metrics.jsonl has every step."""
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

    _from_name = field_validator("teacher", mode="before")(by_name)

    def __init__(self, folder: str | Path | None = None, /, **given: Any) -> None:
        settings = from_trl(
            given if folder is None else {"output_dir": folder, **given}, type(self).model_fields, self.moved
        )
        try:
            super().__init__(**settings)
            # Any model and reward will do to find the mistakes in the other settings now.
            resolve(self.recipe(self.model_section("any"), [RewardConfig(name="format")], LoraSettings(), 1), "train")
        except ValueError as error:
            message = explain(error, type(self)) if isinstance(error, ValidationError) else str(error)
            keys = [
                f" {name} sets {self.moved[name]}."
                for name in given
                if name in self.moved and self.moved[name].split(".")[-1] in message
            ]
            raise UserError(f"{message.rstrip('.')}.{''.join(keys)}" if keys else message) from None
        if self.gradient_accumulation_steps > 1 and "prompts_per_step" not in given:
            logger.warning(
                "gradient_accumulation_steps splits each update's %d prompts, where TRL's would multiply them. "
                "Set prompts_per_step to choose the batch.",
                self.prompts_per_step,
            )

    def model_section(self, name: str) -> ModelConfig:
        """Returns the `model` section that loads this name."""
        given = ({} if self.bf16 is None else {"dtype": "bfloat16" if self.bf16 else "float32"}) | (
            self.model_init_kwargs or {}
        )
        if "name" in given:
            raise UserError("model_init_kwargs: the model's name is the trainer's argument `model`.")
        dtype = str(given.get("dtype", "auto")).removeprefix("torch.")
        return validated(ModelConfig, given | {"name": name, "dtype": dtype}, "model_init_kwargs: ")

    def teacher_section(self) -> ModelConfig | None:
        return self.teacher

    def turns_section(self, tools: Any, environment_factory: Any) -> TurnsConfig | None:
        """Returns the `turns` section. The trainer's arguments bring TRL's limits and its order of calls."""
        given = {key: value for key, value in (("tools", tools), ("environment", environment_factory)) if value}
        if twice := given.keys() & self.turns.keys():
            raise UserError(f"The trainer has an argument for turns.{min(twice)}, which is set too. Keep one.")
        if not given and not self.turns:
            return None
        trls = {"max_turns": None, "max_tokens": self.sampling.max_new_tokens, "thread_safe": False}
        trls["max_result_tokens"] = self.turns.get("max_tokens") or self.sampling.max_new_tokens
        return validated(TurnsConfig, (trls if given else {}) | given | self.turns, "turns: ")

    def recipe(
        self,
        model: ModelConfig,
        rewards: list[RewardConfig],
        lora: LoraSettings | None,
        rows: int,
        turns: TurnsConfig | None = None,
    ) -> Recipe:
        """Returns the recipe of a run with these settings on so many rows, which the script holds."""
        training = {key: getattr(self, key) for key in TrainingConfig.model_fields}
        training["merge_for_rollouts"] = self.merge_for_rollouts or lora is None  # a recipe has no other way to say so
        if self.logging_steps:
            training["extra"] = self.extra | {"logging_steps": self.logging_steps}
        if self.num_train_epochs:
            batches = max(1, ceil(self.num_train_epochs * rows / self.prompts_per_step))
            training["max_steps"] = batches * self.objective.updates_per_batch
        data = {key: getattr(self, key) for key in PromptConfig.model_fields | DrawingConfig.model_fields} | {
            "train": SCRIPT
        }
        sections = {name: getattr(self, name) for name in ("sampling", "estimator", "objective", "eval")} | {
            "turns": turns,
            "teacher": self.teacher_section(),
        }
        return validated(
            Recipe, {"model": model, "lora": lora, "data": data, "rewards": rewards, "training": training} | sections
        )
