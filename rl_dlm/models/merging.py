"""Merges a LoRA adapter into its base without losing a small update to rounding."""

from collections.abc import Iterator
from contextlib import contextmanager

import peft
import torch
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from torch import Tensor, nn

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload
from rl_dlm.randomness import generator

# The values of the low half of a float32, which bfloat16 drops.
DROPPED = 2**16


def lora_layers(backbone: nn.Module) -> list[LoraLayer]:
    return [module for module in backbone.modules() if isinstance(module, LoraLayer)]


def plain_layers(backbone: peft.PeftModel) -> list[LoraLayer] | None:
    """Returns the LoRA layers if the adapter only adds B A to dense weights, or None if it does more, as DoRA does."""
    config, layers = backbone.active_peft_config, lora_layers(backbone)
    trains_more = config.modules_to_save or config.trainable_token_indices or config.bias != "none" or config.lora_bias
    plain = all(type(layer) in (Linear, ParamWrapper) and not layer.lora_variant for layer in layers)
    return layers if plain and not trains_more else None


def base_weight(layer: LoraLayer) -> Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight


def round_stochastically(exact: Tensor, stream: int) -> Tensor:
    """Rounds float32 to bfloat16, up or down with the probabilities that leave the expectation as it was.

    The noise is the sum of a number for each row and one for each column. Any two entries are then independent, which
    is all that the variance depends on. It is the same on every device, and in every call for this `stream`.
    """
    rng, shapes = generator("rounding", (0, 0, stream)), ((*exact.shape[:-1], 1), exact.shape[-1:])
    rows, columns = (upload(rng.integers(DROPPED, size=shape, dtype="int32"), exact.device) for shape in shapes)
    exact = exact.nan_to_num(torch.inf, torch.inf, -torch.inf)  # the noise could carry a NaN's bits over to zero
    bits = (rows + columns).bitwise_and_(DROPPED - 1).add_(exact.view(torch.int32))
    return bits.bitwise_and_(-DROPPED).view(torch.float32).bfloat16()


def rounded(exact: Tensor, dtype: torch.dtype, index: int) -> Tensor:
    """Rounds the float32 merged weight of the adapter's layer number `index` to `dtype`.

    At RL's learning rates, B A is far below half a step of bfloat16, so rounding to the nearest would give W back.
    """
    return round_stochastically(exact, index) if dtype == torch.bfloat16 else exact.to(dtype).contiguous()


@torch.no_grad()
def merged_weight(layer: LoraLayer, index: int) -> Tensor:
    """Returns W + B A for the adapter's layer number `index`, in W's dtype."""
    base = base_weight(layer)
    return rounded(layer.get_delta_weight(layer.active_adapters[0]).float() + base, base.dtype, index)


@contextmanager
def lora_merged(model: DiffusionLM, copies: dict[int, Tensor] | None = None) -> Iterator[None]:
    """Runs the model on merged copies of its weights inside the context, if it has a plain LoRA adapter.

    Given the same dict of `copies` each time, it writes them in place. The untouched base weights are put back
    afterwards: unmerging by subtraction would make them drift.
    """
    layers = plain_layers(model.backbone) if isinstance(model.backbone, peft.PeftModel) else None
    if layers is None:
        yield
        return
    originals = [(base_weight(layer), base_weight(layer).data) for layer in layers]
    try:
        for index, (layer, (weight, _)) in enumerate(zip(layers, originals, strict=True)):
            merged = merged_weight(layer, index)
            # Taken out of `copies` meanwhile, since the sampler may move it.
            weight.data = copies.pop(index).copy_(merged) if copies and index in copies else merged
        with model.backbone.disable_adapter():
            yield
        if copies is not None:
            copies.update(enumerate(weight.data for weight, _ in originals))
    finally:
        for weight, base in originals:
            weight.data = base
