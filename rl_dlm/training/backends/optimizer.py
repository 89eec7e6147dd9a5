"""Builds the optimiser and the learning-rate schedule that a recipe names."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from rl_dlm.errors import UserError
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.arguments import UnplacedArguments

LearningRates = Mapping[nn.Parameter, float | None]
"""The parameters that have their own learning rate. None stands for the run's."""

# Biases and norms take no weight decay. A stored optimiser is grouped by this rule, so it must not change.
NO_DECAY = ["bias", "layernorm", "rmsnorm", r"(^|\.)norm($|\.)", r"_norm($|\.)"]
# These change the weights outside `step`, where no gradient is checked and no checkpoint expects it.
UNSUPPORTED = ("layerwise", "lomo", "schedule_free")


def _parameter_groups(model: nn.Module, config: TrainingConfig, rates: LearningRates) -> list[dict[str, Any]]:
    decayed = set(get_parameter_names(model, [nn.LayerNorm], NO_DECAY))
    trained = [(name in decayed, rates.get(p), p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {
            "params": [p for its_decay, its_rate, p in trained if (its_decay, its_rate) == (decay, rate)],
            "weight_decay": config.weight_decay if decay else 0.0,
            "lr": rate or config.learning_rate,
        }
        for rate in dict.fromkeys([None, *rates.values()])
        for decay in (True, False)
    ]
    # A stored optimiser with one learning rate has both of its groups, even if one is empty.
    return [group for group in groups if group["params"] or len(groups) == 2]


def _class_and_options(name: str, model: nn.Module, config: TrainingConfig) -> tuple[Any, dict[str, Any]]:
    given = {key: value for key, value in config.extra.items() if key.startswith(("adam_", "optim"))}
    if name in ("adamw_torch", "adamw_torch_fused"):
        options = {"betas": (given.get("adam_beta1", 0.9), config.adam_beta2), "eps": given.get("adam_epsilon", 1e-8)}
        return torch.optim.AdamW, options | {"lr": config.learning_rate, "fused": name.endswith("fused") or None}
    from transformers import Trainer  # only here, since it imports datasets

    given |= config.model_dump(include={"learning_rate", "adam_beta2", "weight_decay"})
    with patch_environment(accelerate_use_deepspeed="false"):  # or new arguments would replace DeepSpeed's settings
        return Trainer.get_optimizer_cls_and_kwargs(UnplacedArguments(**given, report_to=[]), model)


def make_optimizer(model: nn.Module, config: TrainingConfig, rates: LearningRates) -> torch.optim.Optimizer:
    name = config.extra.get("optim", "adamw_torch_fused")
    if any(word in name for word in UNSUPPORTED):
        raise UserError(
            f"training.extra.optim: {name} changes weights outside the update. Choose another, such as adafactor."
        )
    try:
        optimizer_class, options = _class_and_options(name, model, config)
        optimizer = optimizer_class(options.pop("params", None) or _parameter_groups(model, config, rates), **options)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"training.extra: cannot build the optimiser {name}: {error}") from error
    if options.get("optim_bits") == 8:  # bitsandbytes' 8-bit state is unstable on embeddings
        for embedding in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            optimizer.mng.register_module_override(embedding, "weight", {"optim_bits": 32})
    return optimizer


def make_scheduler(optimizer: torch.optim.Optimizer, config: TrainingConfig) -> Any:
    try:
        options = config.extra.get("lr_scheduler_kwargs")
        options = json.loads(options) if isinstance(options, str) else options  # as `TrainingArguments` takes them
        return get_scheduler(config.schedule, optimizer, config.warmup_steps, config.max_steps, options)
    except (TypeError, ValueError) as error:
        raise UserError(f"training.extra.lr_scheduler_kwargs does not suit this schedule: {error}") from error
