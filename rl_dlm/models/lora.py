"""Adds a LoRA adapter to a `DiffusionLM`, through peft."""

import copy
import re
from collections.abc import Iterable
from dataclasses import fields, replace

import peft
import torch
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import Conv1D, PreTrainedModel

from rl_dlm.errors import UserError
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.fingerprint import tensors_digest
from rl_dlm.models.lora_forward import keep_small_updates
from rl_dlm.models.merging import lora_layers

ADAPTER = "default"
_LAYER = re.compile(r"^.*?\.\d+\.")
_ROUTERS = ("gate", "shared_expert_gate")
# With these options of peft's, an adapter reloads as it was trained, and switching it off gives the base model back.
_OPTIONS = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "fan_in_fan_out", "init_lora_weights", "bias"),
    *("task_type", "inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
}


def _matches(target: str, names: Iterable[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names)


def _projections(backbone: PreTrainedModel) -> list[str]:
    """Lists the backbone's linear layers by name. Routed experts are stacked, but peft finds them by such names too."""
    names = []
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            names.append(name)
        elif name.endswith(".mlp.experts"):
            names += [f"{name}.{projection}" for projection in ("gate_proj", "up_proj", "down_proj")]
    return names


def default_targets(backbone: PreTrainedModel) -> list[str]:
    """Returns the default LoRA targets: every attention and MLP projection, and no router or head."""
    projections = _projections(backbone)
    outside = [name for name in projections if not _LAYER.match(name)]
    targets = set()
    for name in set(projections) - set(outside):
        leaf = name.rpartition(".")[2]
        if leaf not in _ROUTERS and ".router." not in name:
            targets.add(_LAYER.sub("", name) if _matches(leaf, outside) else leaf)
    return sorted(targets)


def _with_targets(backbone: PreTrainedModel, config: peft.LoraConfig) -> peft.LoraConfig:
    """Returns a copy of `config` with the default targets filled in. Refuses a target that matches nothing."""
    config = copy.deepcopy(config)
    defaults = default_targets(backbone)
    # peft's own "all-linear" would adapt the routers.
    if config.target_modules == "all-linear" or not (config.target_modules or config.target_parameters):
        config.target_modules = set(defaults)
    modules = [*_projections(backbone), *(name for name, _ in backbone.named_modules())]
    if isinstance(pattern := config.target_modules, str):
        unmatched = [] if any(re.fullmatch(pattern, name) for name in modules) else [pattern]
    else:
        unmatched = [target for target in config.target_modules or () if not _matches(target, modules)]
    parameters = [name for name, _ in backbone.named_parameters()]
    unmatched += [target for target in config.target_parameters or () if not _matches(target, parameters)]
    unmatched += [target for target in config.modules_to_save or () if not _matches(target, modules)]
    if unmatched:
        raise UserError(
            f"LoRA target_modules: {', '.join(sorted(unmatched))} matches nothing in this model. "
            f"Its projections are {', '.join(defaults)}."
        )
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in backbone.modules())
    return config


def _refuse_options(backbone: PreTrainedModel, config: peft.LoraConfig, is_reference: bool) -> None:
    defaults = peft.LoraConfig()
    for name in (field.name for field in fields(defaults) if field.name not in _OPTIONS):
        if getattr(config, name) != getattr(defaults, name):
            raise UserError(f"The LoRA option {name} is not supported. Remove it from the LoraConfig.")
    if (init := config.init_lora_weights) not in (True, False, "gaussian", "orthogonal"):
        raise UserError(
            f"init_lora_weights={init!r} is not supported, since it changes the base model, which is the reference "
            "policy. Use True, 'gaussian' or 'orthogonal'."
        )
    has_biases = any(name.endswith("bias") for name, _ in backbone.named_parameters())
    if config.bias != "none" and has_biases and (is_reference or backbone.dtype != torch.float32):
        harm = "moves the KL term's reference" if is_reference else "rounds their small updates away in bfloat16"
        raise UserError(
            f"bias={config.bias!r} trains the base model's own biases, which {harm}. Use bias='none', with "
            "lora_bias=True if you like."
        )


def _refuse_tied(backbone: PreTrainedModel, targets: str | Iterable[str] | None) -> None:
    for module in (name.rpartition(".")[0] for pair in backbone.all_tied_weights_keys.items() for name in pair):
        if isinstance(targets, str):
            adapted = bool(re.fullmatch(targets, module))
        else:
            adapted = any(_matches(target, [module]) for target in targets or ())
        if adapted:
            raise UserError(
                f"LoRA cannot adapt {module}: the embeddings and the output head share one matrix, so the "
                "adapter could not be merged. Remove that target, or train all weights."
            )


def wrap(backbone: PreTrainedModel, config: peft.LoraConfig) -> peft.PeftModel:
    """Returns the backbone wrapped in a PEFT model with a new adapter."""
    _refuse_tied(backbone, config.target_modules)
    dropout = config.lora_dropout
    if any(name.endswith(".experts") for name, _ in backbone.named_modules()):
        config.lora_dropout = 0.0  # peft refuses dropout on stacked experts; the other layers get theirs below.
    try:
        model = peft.get_peft_model(backbone, config)
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(f"These LoRA settings do not fit the model: {' '.join(str(error).split())}") from error
    if dropout != config.lora_dropout:
        for layer in lora_layers(model):
            if not isinstance(layer, ParamWrapper):
                layer.lora_dropout[ADAPTER] = nn.Dropout(dropout)
    return model.train(backbone.training)


def lora_config(model: DiffusionLM, settings: LoraSettings) -> peft.LoraConfig:
    """Builds peft's config from a recipe's `lora` section."""
    alpha = settings.alpha or settings.r
    return peft.LoraConfig(
        r=settings.r,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=settings.dropout,
        target_modules=list(settings.target_modules or default_targets(model.backbone)),
    )


def add_lora(model: DiffusionLM, config: peft.LoraConfig, seed: int = 0, base_is_reference: bool = False) -> None:
    """Adds a trainable LoRA adapter to `model`, in place. Adapters are float32 whatever the base's dtype."""
    if not isinstance(config, peft.LoraConfig):
        raise UserError(f"Only LoRA is supported, not {type(config).__name__}. Pass a peft.LoraConfig.")
    if isinstance(model.backbone, peft.PeftModel):
        raise UserError("This model already has a LoRA adapter. Save it and load that folder to train another on top.")
    _refuse_options(model.backbone, config, base_is_reference)
    config = _with_targets(model.backbone, config)
    _refuse_tied(model.backbone, config.modules_to_save)
    if model.source and model.source.loaded_digest != tensors_digest(model.backbone.parameters()):
        model.source = replace(model.source, base=None, merged_adapters=())
    config.inference_mode = False
    config.task_type = None  # A task's wrapper adds next-token generation, which a masked LM lacks.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # peft draws from the CPU's global generator
        model.backbone = wrap(model.backbone, config)
    keep_small_updates(model.backbone, ADAPTER, model.dtype)
