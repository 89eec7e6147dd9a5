"""Sampling from a LoRA model at the cost of a plain one."""

from collections.abc import Iterator
from contextlib import contextmanager

import peft
import torch
from peft.tuners.lora import Linear, LoraLayer

from rl_dlm.models.diffusion_lm import DiffusionLM


def plain_layers(backbone: peft.PeftModel) -> list[Linear] | None:
    """The adapted layers, if adding B A to each weight is all that the adapter does."""
    config = backbone.active_peft_config
    layers = [module for module in backbone.modules() if isinstance(module, LoraLayer)]
    more = config.modules_to_save or config.trainable_token_indices or config.bias != "none" or config.lora_bias
    return None if more or any(type(layer) is not Linear or layer.lora_variant for layer in layers) else layers


@contextmanager
def lora_merged(model: DiffusionLM) -> Iterator[None]:
    """Swaps merged copies in, and the untouched base weights back: unmerging by subtraction would drift them."""
    layers = plain_layers(model.backbone) if isinstance(model.backbone, peft.PeftModel) else None
    if layers is None:
        yield
        return
    originals = [(layer.get_base_layer().weight, layer.get_base_layer().weight.data) for layer in layers]
    try:
        with torch.no_grad():
            for layer, (weight, base) in zip(layers, originals, strict=True):
                weight.data = (base + layer.get_delta_weight(model.backbone.active_adapter)).to(base.dtype)
        with model.backbone.disable_adapter():
            yield
    finally:
        for weight, base in originals:
            weight.data = base
