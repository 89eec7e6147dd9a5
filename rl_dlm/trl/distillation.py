"""The trainer for on-policy distillation, in the manner of TRL's `DistillationTrainer`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import peft
from transformers import PreTrainedModel, TrainerCallback

from rl_dlm.errors import UserError
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.rewards.cells import Row
from rl_dlm.runs.layout import SCRIPT
from rl_dlm.section import by_name, validated
from rl_dlm.trl.config import DiffusionGRPOConfig
from rl_dlm.trl.inputs import loaded_model
from rl_dlm.trl.names import MOVED
from rl_dlm.trl.trainer import DiffusionGRPOTrainer

Model: TypeAlias = DiffusionLM | PreTrainedModel | str | Path
ONE_TEACHER = "A run has one teacher, and not one for each `teacher_id`. Train on each teacher's rows in turn."


def _backbone(model: Model) -> Any:
    return model.backbone if isinstance(model, DiffusionLM) else model


class DiffusionDistillationConfig(DiffusionGRPOConfig):
    """Takes the keys of `DiffusionGRPOConfig`, and those of TRL's `DistillationConfig` that mean the same here.

    `beta` chooses the divergence, and the objective is `distill` unless another is named.
    """

    moved: ClassVar[Mapping[str, str]] = MOVED | {"beta": "objective.beta"}
    objective: ObjectiveConfig = ObjectiveConfig(name="distill")
    teacher_model_name_or_path: str | Path | None = None
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | None = None
    """The keywords of `load_model`, for the teacher."""

    def __init__(self, folder: str | Path | None = None, /, **given: Any) -> None:
        if isinstance(given.get("teacher_model_name_or_path"), Mapping):
            raise UserError(ONE_TEACHER)
        if given.get("teacher") is not None:
            raise UserError("Name the teacher as teacher_model_name_or_path, or pass the trainer a teacher_model.")
        objective = by_name(given.get("objective", {}))
        if isinstance(objective, dict):
            objective = {"name": "distill"} | objective
        super().__init__(folder, **given | {"objective": objective})

    def teacher_section(self) -> ModelConfig:
        """Returns the `teacher` section. One that has no name is a model that the script passes."""
        given = {"name": str(self.teacher_model_name_or_path or SCRIPT), "revision": self.teacher_model_revision}
        options = self.teacher_model_init_kwargs or {}
        if twice := [key for key, value in given.items() if value and key in options]:
            raise UserError(
                f"teacher_model_init_kwargs: the teacher's {twice[0]} has an argument of its own. Use that."
            )
        dtype = str(options.get("dtype", "auto")).removeprefix("torch.")
        return validated(ModelConfig, given | options | {"dtype": dtype}, "teacher_model_init_kwargs: ")


class DiffusionDistillationTrainer(DiffusionGRPOTrainer):
    """Trains a masked diffusion LM to match a teacher on its own samples.

    `teacher_model` is a diffusion model or a causal LM, by name or loaded, or "self". The other arguments are those of
    `DiffusionGRPOTrainer`. `reward_funcs` are optional, and only logged unless the objective has a policy loss.
    """

    def __init__(
        self,
        model: Model,
        teacher_model: Model | None = None,
        args: DiffusionDistillationConfig | None = None,
        train_dataset: Iterable[Row] | None = None,
        eval_dataset: Iterable[Row] | Mapping[str, Iterable[Row]] | None = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        peft_config: peft.LoraConfig | None = None,
        reward_funcs: Any = None,
        **others: Any,
    ) -> None:
        if not isinstance(config := args or DiffusionDistillationConfig(), DiffusionDistillationConfig):
            raise UserError(f"`args` is a {type(args).__name__}. Pass an rl_dlm.DiffusionDistillationConfig.")
        if isinstance(teacher_model, Mapping):
            raise UserError(ONE_TEACHER)
        if (teacher_model is None) == (config.teacher_model_name_or_path is None):
            raise UserError("Give one teacher: as teacher_model, or as the config's teacher_model_name_or_path.")
        if isinstance(teacher_model, str | Path):
            config = config.model_copy(update={"teacher_model_name_or_path": teacher_model})
        elif teacher_model is not None and _backbone(teacher_model) is _backbone(model):
            raise UserError("teacher_model is the model that is trained. Pass a copy of it, or 'self'.")
        elif teacher_model is not None:
            revision = {"revision": config.teacher_model_revision} if config.teacher_model_revision else {}
            given = (config.teacher_model_init_kwargs or {}) | revision
            self._loaded_teacher = loaded_model(teacher_model, given, processing_class, as_teacher=True)
        super().__init__(
            model, reward_funcs, config, train_dataset, eval_dataset, processing_class, callbacks, peft_config, **others
        )
