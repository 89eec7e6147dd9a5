"""The recipe, which is the one config of a run. A YAML file and the Python trainer each build one."""

from functools import reduce
from operator import or_
from typing import Any, Self

from pydantic import field_validator, model_validator

from rl_dlm.data.config import DataConfig
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.methods.table import OBJECTIVES
from rl_dlm.models.config import SELF, LoraSettings, ModelConfig
from rl_dlm.objectives.config import LOSS_NAMES, ObjectiveConfig
from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.recipe.evaluation import EvalConfig
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.secrets import redacted
from rl_dlm.section import Section, by_name
from rl_dlm.user_functions import check_choice, name_of

_SUPERVISED: list[type[ObjectiveSection]] = [VrpoConfig, *OBJECTIVES]
SUPERVISED_OBJECTIVES = {section.model_fields["name"].default: section for section in _SUPERVISED}
_AnySupervised: Any = reduce(or_, _SUPERVISED)


class Recipe(Section):
    """Describes a run: its model, data, rewards and method."""

    model: ModelConfig
    lora: LoraSettings | None = None
    """Without it, all weights are trained."""
    teacher: ModelConfig | None = None
    """The model to distil from, or `self` for the student at the step that revealed each token."""
    data: DataConfig
    rewards: list[RewardConfig] = []
    sampling: SamplingConfig = SamplingConfig()
    turns: TurnsConfig | None = None
    """Without it, an episode is one turn."""
    estimator: EstimatorConfig = EstimatorConfig()
    objective: ObjectiveConfig | _AnySupervised | None = None
    """By default GRPO for `train`, and the estimator's likelihood for `sft`."""
    training: TrainingConfig = TrainingConfig()
    eval: EvalConfig = EvalConfig()

    _from_name = field_validator("model", "teacher", mode="before")(by_name)

    @field_validator("objective", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        """Picks the section by its name. The union would report a mistake once for each of its members."""
        value = by_name(value)
        if value is None or isinstance(value, Section):
            return value
        name = value.get("name", "grpo") if isinstance(value, dict) else None
        check_choice("objective", name or value, [*LOSS_NAMES, *SUPERVISED_OBJECTIVES])
        return SUPERVISED_OBJECTIVES.get(name, ObjectiveConfig).model_validate(value)

    @model_validator(mode="before")
    @classmethod
    def _pairs_for_vrpo(cls, tree: Any) -> Any:
        """Reads data that names no task as preference pairs, if the objective trains on those."""
        objective, data = tree.get("objective"), tree.get("data")
        if (objective.get("name") if isinstance(objective, dict) else objective) != "vrpo" or not isinstance(
            data, dict
        ):
            return tree
        return tree if data.get("task") or data.get("mix") else tree | {"data": data | {"task": "preference"}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.eval.sampling_over(self.sampling)  # refuses keys that do not fit together
        sizes = (self.model.block_size, self.sampling.block_size)
        if self.model.attention not in (None, "bidirectional") and None not in sizes and sizes[0] != sizes[1]:
            raise ValueError(f"sampling.block_size ({sizes[1]}) must be the block-causal model's ({sizes[0]})")
        if self.teacher and self.teacher.device:
            raise ValueError("the teacher runs on the student's device: remove teacher.device")
        if self.teacher and self.teacher.stop_tokens:
            raise ValueError("only the student samples, and so only it stops: remove teacher.stop_tokens")
        if self.teacher and self.teacher.name == SELF and self.teacher != ModelConfig(name=SELF):
            raise ValueError("teacher: self is the student as it is, and takes no other keys")
        if self.turns and not all(each.section.takes_turns for each in self.samplings):
            raise ValueError("this sampler writes one text of a fixed length. Remove it, or the `turns` section")
        return self

    @property
    def eval_sampling(self) -> SamplingConfig:
        return self.eval.sampling_over(self.sampling)

    @property
    def samplings(self) -> tuple[SamplingConfig, SamplingConfig]:
        """The sampling settings of training and of evaluation."""
        return self.sampling, self.eval_sampling

    @property
    def rl(self) -> ObjectiveConfig:
        """The `objective` section of an RL run."""
        if not isinstance(self.objective, ObjectiveConfig | None):
            raise UserError(f"objective: {self.objective.name} is for `rl-dlm sft`. For `train`, set objective=grpo.")
        return self.objective or ObjectiveConfig()

    def resolved(self, secrets: dict[str, str] | None = None) -> dict[str, Any]:
        """Returns every key, in a form that loads as an equal recipe from any folder.

        A callable becomes its name, and a secret that of an environment variable. `secrets` gains those variables.
        """
        return redacted(self.model_dump(mode="json", fallback=name_of), secrets)
