"""The RL trainer in the manner of TRL's `GRPOTrainer`, which builds a recipe and runs it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_utils import TrainOutput

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.fingerprint import tensors_digest
from rl_dlm.recipe.resolve import for_model, resolve
from rl_dlm.rewards.cells import Row
from rl_dlm.runs.forks import real_path, source_of
from rl_dlm.runs.layout import SCRIPT
from rl_dlm.runs.provenance import LOADED_TEACHER
from rl_dlm.training.backends.arguments import PASSED_ON
from rl_dlm.training.build import algorithm_class, build_algorithm
from rl_dlm.training.from_recipe import stored_recipe
from rl_dlm.training.record import run_record
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.trainer import Trainer
from rl_dlm.trl.config import DiffusionGRPOConfig
from rl_dlm.trl.describe import with_objects_described
from rl_dlm.trl.inputs import eval_sets_of, loaded_model, lora_section, reward_entries, rows_of

_SETTINGS = (*PASSED_ON, "lr_scheduler_type", "lr_scheduler_kwargs", "optim", "adam_beta1", "adam_epsilon")
# For the arguments of TRL's trainer that ours lacks.
INSTEAD = {
    "tokenizer": "Pass it as processing_class.",
    "optimizers": "Assign trainer.optimizer and trainer.lr_scheduler before train().",
    "quantization_config": "Set model_init_kwargs={'load_in_4bit': True}.",
    "rollout_func": "Rollouts come from our samplers. To answer their turns, set turns={'respond': function}.",
}


class DiffusionGRPOTrainer(Trainer):
    """Trains a masked diffusion LM with GRPO or one of its relatives.

    `model` is a hub id, a folder, a `DiffusionLM` or a `PreTrainedModel`. `reward_funcs` are functions and reward
    models in TRL's convention, or a recipe's `rewards` entries. A data set is a sequence of rows with a `prompt`
    column, and `eval_dataset` may be a dict of them. `tools` and `environment_factory` are as in TRL. `train()` writes
    a run folder, and `policy` is the model being trained.
    """

    _loaded_teacher: DiffusionLM | None = None

    def __init__(
        self,
        model: DiffusionLM | PreTrainedModel | str | Path,
        reward_funcs: Any = None,
        args: DiffusionGRPOConfig | None = None,
        train_dataset: Iterable[Row] | None = None,
        eval_dataset: Iterable[Row] | Mapping[str, Iterable[Row]] | None = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: peft.LoraConfig | None = None,
        *,
        reward_processing_classes: Any = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        environment_factory: Callable[[], Any] | dict[str, Callable[[], Any]] | None = None,
        **others: Any,
    ) -> None:
        if name := next(iter(others), None):
            raise UserError(f"The trainer has no argument {name}. {INSTEAD.get(name, 'Settings go in `args`.')}")
        if not isinstance(config := args or DiffusionGRPOConfig(), DiffusionGRPOConfig):
            raise UserError(f"`args` is a {type(args).__name__}. Pass an rl_dlm.DiffusionGRPOConfig.")
        turns = config.turns_section(tools, environment_factory)
        if train_dataset is None and turns and None in turns.environments:
            train_dataset = [{}] * config.prompts_per_step
        rows = Rows(rows_of("train_dataset", train_dataset), eval_sets_of(eval_dataset))
        for row in [*rows.train, *rows.held_out] if turns and turns.environments else ():
            row.setdefault("prompt", [{"role": "user", "content": ""}])  # its `reset` gives the text
        if config.eval_strategy == "no" and rows.held_out:
            raise UserError("eval_strategy is 'no', but a run with an eval_dataset evaluates. Remove one of the two.")
        rewards = reward_entries(reward_funcs, reward_processing_classes, config.reward_weights)
        loaded = loaded_model(model, config.model_init_kwargs or {}, processing_class)
        section = config.model_section(str(model) if loaded is None else SCRIPT)
        self._given = config.recipe(section, rewards, lora_section(peft_config), len(rows.train), turns)

        recipe = resolve(self._given, "train")
        if recipe.teacher and recipe.teacher.name == SCRIPT and self._loaded_teacher is None:
            raise UserError("`args` names no teacher. Use DiffusionDistillationTrainer, and pass it a teacher_model.")
        recipe.training.export_hub_token()
        start = None if loaded is None else tensors_digest(loaded.backbone.parameters())
        runtime = Runtime(
            section,
            loaded,
            processing_class,
            peft_config,
            torch.bfloat16 if config.bf16 else None,
            self._loaded_teacher,
        )
        teacher = self._loaded_teacher and tensors_digest(self._loaded_teacher.backbone.parameters())
        algorithm = build_algorithm(recipe, "train", rows, runtime)
        self.model, self.processing_class = algorithm.backend.policy.backbone, algorithm.backend.policy.tokenizer
        self.accelerator = algorithm.backend.accelerator
        record = ranks.on_first_rank(lambda: run_record(recipe, rows))
        if teacher:
            record = record._replace(
                inputs={**record.inputs, "models": record.inputs["models"] | {LOADED_TEACHER: teacher}}
            )
        super().__init__(algorithm, with_objects_described(record, algorithm.setup, start), callbacks or ())
        self._shown = copy.copy(self.args)

    def __init_subclass__(cls) -> None:
        """Refuses a subclass that overrides a hook of transformers' `Trainer`, since that would silently do nothing."""
        if cls.__module__.startswith("rl_dlm."):  # transformers' class would import datasets
            return
        if hooks := vars(cls).keys() & set(dir(transformers.Trainer)) - set(dir(DiffusionGRPOTrainer)):
            raise UserError(
                f"{cls.__name__} overrides {', '.join(sorted(hooks))}, which rl-dlm's loop never calls. Remove that, "
                "and give a loss of your own as `objective`, or a TrainerCallback."
            )

    def train(
        self, resume_from_checkpoint: bool | str | Path | None = False, *, overwrite: bool = False
    ) -> TrainOutput | None:
        """Trains to the end and writes `final/`. Returns None if the checkpoint to resume from was already the end.

        True resumes the run in `output_dir`. The path of another run's checkpoint continues that here.
        """
        resume, resume_from = ranks.on_first_rank(lambda: self._read_resume(resume_from_checkpoint, overwrite))
        self._record = self._record._replace(resume_from=resume_from)
        if edited := [key for key in _SETTINGS if getattr(self.args, key) != getattr(self._shown, key)]:
            raise UserError(f"trainer.args only shows the settings. Set {edited[0]} in the DiffusionGRPOConfig.")
        # A resumed run keeps the defaults that it started with, and only now is it known whether this is one.
        stored = ranks.on_first_rank(lambda: stored_recipe(self._folder, resume, resume_from))
        recipe, setup = resolve(self._given, "train", stored), self._algorithm.setup
        if (running := for_model(recipe, "train", self.policy.spec)) != setup.recipe:
            self._algorithm = algorithm_class(recipe, "train")(replace(setup, recipe=running))
            kept = {name: recipe.resolved()[name] for name in ("sampling", "estimator", "eval")}
            self._record = self._record._replace(recipe={**self._record.recipe, **kept})
        return super().train(resume, overwrite=overwrite)

    def _read_resume(self, given: Any, overwrite: bool) -> tuple[bool, Path | None]:
        """Returns whether to resume, and the checkpoint to fork. A script that is run again continues its fork."""
        if isinstance(given, bool | None):
            return bool(given), None
        if not isinstance(given, str | Path):
            raise UserError(f"resume_from_checkpoint is a {type(given).__name__}. Pass True, or a checkpoint's path.")
        checkpoint = real_path(given)
        if [checkpoint] == [each.resolve() for each in self._folder.checkpoints()[-1:]]:
            return True, None
        return not overwrite and checkpoint == source_of(self._folder), checkpoint

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_local_process_zero(self) -> bool:
        return self.state.is_local_process_zero

    def is_world_process_zero(self) -> bool:
        return self.state.is_world_process_zero

    @property
    def optimizer(self) -> Any:
        """None until `train` makes it, as is `lr_scheduler`. One that is assigned before then is used in its place."""
        return self._backend.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._backend.optimizer = optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._backend.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._backend.scheduler = scheduler
