"""Decides where a run's policy lives and what drives it. A dry run puts a subclass in its place."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import peft
import torch
from transformers import TrainingArguments

from rl_dlm.distributed.process_group import local_device
from rl_dlm.models.checkpoints.load import choose_device, choose_dtype, load_model, load_section
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.arguments import training_arguments
from rl_dlm.training.backends.base import Backend


@dataclass
class Runtime:
    """Loads the policy, joins the process group and chooses the backend. The optional fields are a script's objects."""

    settings: ModelConfig
    model: DiffusionLM | None = None
    """The model itself, if it is already loaded."""
    tokenizer: Any = None
    peft_config: peft.LoraConfig | None = None
    compute_dtype: torch.dtype | None = None
    loaded_teacher: DiffusionLM | None = None

    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Returns the device and dtype that the model has, or will be loaded with."""
        if self.model is not None:
            return local_device(self.model.device), self.model.dtype
        device = choose_device(local_device(choose_device(self.settings.device)))
        return device, choose_dtype(self.settings.dtype, device)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that passes compute in. It stays the same when trained weights are raised to float32."""
        return self.compute_dtype or self.placement()[1]

    def load(self) -> DiffusionLM:
        return load_model(**self.settings.model_dump(exclude={"device"}), device=self.placement()[0])

    def policy(self) -> DiffusionLM:
        """Returns the model to train, on this rank's device."""
        policy, device = self.load() if self.model is None else self.model, self.placement()[0]
        if policy.device != device and device.type == "cuda":
            policy.to(device)  # a program loaded it on another rank's GPU
        policy.tokenizer = self.tokenizer or policy.tokenizer
        return policy

    def load_again(self) -> DiffusionLM:
        return self.load() if self.model is None else copy.deepcopy(self.model)

    def teacher(self, settings: ModelConfig) -> DiffusionLM:
        """Returns the teacher on this rank's device. By default it has the dtype that the student computes in."""
        device = self.placement()[0]
        if self.loaded_teacher is not None:
            return self.loaded_teacher if self.loaded_teacher.device == device else self.loaded_teacher.to(device)
        dtype = str(self.dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype
        return self._load_teacher(settings.model_copy(update={"dtype": dtype}))

    def _load_teacher(self, settings: ModelConfig) -> DiffusionLM:
        return load_section(settings.model_copy(update={"device": str(self.placement()[0])}), as_teacher=True)

    def arguments(self, recipe: Recipe, evaluates: bool) -> TrainingArguments:
        return training_arguments(recipe, self.placement()[0], self.dtype, evaluates)

    def backend(self, policy: DiffusionLM, config: TrainingConfig, args: TrainingArguments) -> Backend:
        if config.deepspeed is None:
            return Backend(policy, config, self.dtype)
        from rl_dlm.training.backends.zero import DeepSpeedBackend, Zero3Backend

        backend = Zero3Backend if args.deepspeed_plugin.zero_stage == 3 else DeepSpeedBackend
        return backend(policy, config, self.dtype, args)
