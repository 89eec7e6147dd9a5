"""Writes a model in the form that vLLM loads through our plugin."""

import json
from pathlib import Path

import peft
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.save import stock_named, untied, write_shards
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.merging import base_weight, merged_weight, plain_layers
from rl_dlm.models.spec import VLLM_ARCHITECTURES


def require_servable(model: DiffusionLM) -> None:
    """Raises an error with the reason if vLLM cannot run this model."""
    spec, backbone = model.spec, model.backbone
    if not spec.block_causal:
        reason = "a bidirectional model computes its whole canvas again at each step, so it has no cache to serve"
    elif spec.causal_prefix:
        reason = "our plugin has no causal_prefix attention"
    elif backbone.config.model_type not in VLLM_ARCHITECTURES:
        reason = (
            f"it serves the dense classes {', '.join(VLLM_ARCHITECTURES)}, and this is {backbone.config.model_type}"
        )
    elif spec.block_origin != "sequence_start":
        reason = "its prefix cache needs blocks that count from the sequence's start"
    elif getattr(backbone, "is_loaded_in_4bit", False) or (
        isinstance(backbone, peft.PeftModel) and not plain_layers(backbone)
    ):
        reason = "it is sent merged weights, which needs plain LoRA on an unquantised base"
    else:
        return
    raise UserError(f"vLLM cannot run this model: {reason}. Use the built-in engine.")


@torch.no_grad()
def write_merged_weights(model: DiffusionLM, folder: Path) -> None:
    """Writes the weights under stock names, with any LoRA adapter merged in. The live model is not changed."""
    backbone = model.backbone
    layers = plain_layers(backbone) if isinstance(backbone, peft.PeftModel) else None
    adapted = {id(base_weight(layer)): (layer, i) for i, layer in enumerate(layers or ()) if not layer.disable_adapters}

    def merged(weight: Tensor) -> Tensor:
        return (merged_weight(*adapted[id(weight)]) if id(weight) in adapted else weight).cpu()

    tensors = stock_named(untied(backbone.state_dict(keep_vars=True), backbone))
    write_shards({name: merged(tensor).detach() for name, tensor in tensors.items()}, folder)


def mark_for_vllm(model: DiffusionLM, folder: Path) -> None:
    """Adds the plugin's settings to the configs of a full model saved in stock names. `load_model` still reads it."""
    config, spec = json.loads((folder / "config.json").read_bytes()), model.spec
    config["architectures"] = [VLLM_ARCHITECTURES[config["model_type"]]]
    config |= {"canvas_length": spec.block_size, "rl_dlm": spec.model_dump(mode="json")}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": spec.stop_ids}))
