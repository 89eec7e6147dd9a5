"""Runs LoRA so that a small update survives the rounding of each layer's output, on a bfloat16 or 4-bit base.

peft rounds W x to bfloat16 and then adds B A x. Below half a step of bfloat16, that sum rounds straight back to W x.
Here B A x is the addend of the matrix product itself, which adds in float32 and rounds once. In any dtype, that
also saves two passes over the output.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import Conv1D

from rl_dlm.models.merging import base_weight, lora_layers, rounded


def _dense_weight(linear: nn.Linear) -> Tensor:
    if (state := getattr(linear.weight, "quant_state", None)) is None:
        return linear.weight.T if isinstance(linear, Conv1D) else linear.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(linear.weight.data, state)


def _product(linear: nn.Linear, input: Tensor, addend: Tensor | None) -> Tensor:
    weight = _dense_weight(linear).to(input.dtype).T
    return input @ weight if addend is None else torch.addmm(addend, input, weight)


class _FrozenProduct(torch.autograd.Function):
    """Reads the weight again in the backward pass. Autograd would keep the dequantised, or gathered, copy."""

    @staticmethod
    def forward(context: Any, linear: nn.Linear, input: Tensor, addend: Tensor | None) -> Tensor:
        context.linear = linear
        return _product(linear, input, addend)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, of_input, of_addend = context.needs_input_grad
        to_input = gradient @ _dense_weight(context.linear).to(gradient.dtype) if of_input else None
        return None, to_input, gradient if of_addend else None


class _LoraProduct(torch.autograd.Function):
    """Computes W x + scaling B A x for a frozen W, in five operations, with no copy of the output or its gradient."""

    @staticmethod
    def forward(context: Any, linear: nn.Linear, input: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
        down, up = down.to(input.dtype), up.to(input.dtype)
        low = input @ down.T
        output = low @ up.T
        context.linear, context.scaling = linear, scaling
        context.save_for_backward(input, low, down, up)
        return torch.addmm(output, input, _dense_weight(linear).to(input.dtype).T, beta=scaling, out=output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, low, down, up), to_input = context.saved_tensors, None
        scaled = partial(torch.addmm, low.new_empty(()), beta=0, alpha=context.scaling)
        to_low = scaled(gradient, up)
        if context.needs_input_grad[1]:
            to_input = to_low @ down
            torch.addmm(to_input, gradient, _dense_weight(context.linear).to(low.dtype), out=to_input)
        return None, to_input, to_low.T @ input, scaled(gradient.T, low), None


def _linear_with_update(linear: nn.Linear, input: Tensor, update: Tensor | None = None) -> Tensor:
    """Computes W x + `update` + b for a [..., width] input."""
    rows, addend = input.reshape(-1, input.shape[-1]), None if update is None else update.reshape(-1, update.shape[-1])
    if hasattr(linear, "frozen_down"):
        down, up = (linear.get_buffer(name).to(rows.dtype) for name in ("frozen_down", "frozen_up"))
        addend = rows @ down.T @ up.T if addend is None else torch.addmm(addend, rows @ down.T, up.T)
    frozen = torch.is_grad_enabled() and not linear.weight.requires_grad
    output = (_FrozenProduct.apply if frozen else _product)(linear, rows, addend)
    # In the addend, a bias would be large enough to round the update away.
    output = output if linear.bias is None else output + linear.bias.to(output.dtype)
    return output.view(*input.shape[:-1], output.shape[-1])


def _lora_layer(layer: LoraLayer, adapter: str, input: Tensor, **options: Any) -> Tensor:
    if options or layer.disable_adapters or layer.merged or layer.active_adapters != [adapter]:
        return type(layer).forward(layer, input, **options)
    if variant := layer.lora_variant.get(adapter):  # such as DoRA: peft finds its update, in the adapter's float32
        dtype = layer.lora_A[adapter].weight.dtype
        plain = layer.base_layer(input).to(dtype)
        update = variant.forward(layer, active_adapter=adapter, x=input.to(dtype), result=plain) - plain
        return layer.base_layer(input, update.to(input.dtype))
    base, down, up, scaling = layer.base_layer, layer.lora_A[adapter], layer.lora_B[adapter], layer.scaling[adapter]
    dropped = layer.lora_dropout[adapter](input)
    # ZeRO-3 gathers a weight as its module is called.
    calls_modules = hasattr(next(down.parameters()), "ds_id") or torch.is_autocast_enabled(input.device.type)
    has_more_terms = dropped is not input or layer.lora_bias[adapter] or hasattr(base, "frozen_down")
    if calls_modules or has_more_terms or base.weight.requires_grad:
        return base(input, up(down(dropped) * scaling))
    output = _LoraProduct.apply(base, input.flatten(0, -2), down.weight, up.weight, scaling)
    output = output if base.bias is None else output + base.bias.to(output.dtype)
    return output.view(*input.shape[:-1], output.shape[-1])


class _LoraMatrix(nn.Linear):
    """A LoRA matrix, A or B, that computes in its input's dtype while its weights stay in float32.

    peft would keep a float32 copy of each adapter's input, and autocast would also lower float32 routers.
    """

    def __init__(self, linear: nn.Linear, scaling: float) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias, self.scaling = linear.weight, linear.bias, scaling

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else (self.bias * self.scaling).to(input.dtype)  # B's input is scaled already
        return nn.functional.linear(input, self.weight.to(input.dtype), bias)


def _take_updates(linear: Any) -> None:
    linear.forward = partial(_linear_with_update, linear)


def _round_once(layer: LoraLayer, adapter: str) -> None:
    """Makes a LoRA layer add its update inside the base's product."""
    if not layer.lora_variant:
        for matrices in (layer.lora_A, layer.lora_B):
            matrices[adapter] = _LoraMatrix(matrices[adapter], layer.scaling[adapter])
    elif layer.use_dora[adapter]:  # peft took the first magnitudes in bfloat16, which would change the model
        down, up, scaling = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter]
        magnitudes = layer.lora_magnitude_vector[adapter]
        magnitudes.update_layer(base_layer=layer.base_layer, lora_A=down, lora_B=up, scaling=scaling)
    _take_updates(layer.base_layer)
    layer.forward = partial(_lora_layer, layer, adapter)


@contextmanager
def _replaced(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Makes the module compute with these tensors in place of its parameters, which an instance's attributes hide."""
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]


def _stacked_layer(layer: ParamWrapper, adapter: str, index: int, *inputs: Any, **options: Any) -> Tensor:
    """Runs routed experts, whose grouped product takes no addend, on the merged weights that rollouts use."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, *inputs, **options)
    base, update = base_weight(layer), layer.get_delta_weight(adapter)
    merged = base + update  # for its gradient
    merged.detach().copy_(rounded(update.detach().float().add_(base), base.dtype, index))
    with _replaced(layer.get_base_layer(), {layer.parameter_name: merged}):
        return layer.base_layer(*inputs, **options)


def _lowered(module: nn.Module, forward: Callable[..., Any], dtype: torch.dtype, *inputs: Any, **options: Any) -> Any:
    with _replaced(module, {name: each.to(dtype) for name, each in module.named_parameters(recurse=False)}):
        return forward(*inputs, **options)


def _train_in_float32(copy: nn.Module, dtype: torch.dtype) -> None:
    """Keeps a module's weights in float32, where the optimiser's steps add up, while it still computes in `dtype`."""
    for module in copy.float().modules():
        module.forward = partial(_lowered, module, module.forward, dtype)  # a hook would run before ZeRO-3 gathers


def keep_small_updates(model: nn.Module, adapter: str, dtype: torch.dtype) -> None:
    """Changes how a PEFT model's new adapter runs on a base in `dtype`."""
    in_float32 = dtype == torch.float32
    for index, layer in enumerate(lora_layers(model)):
        base = layer.get_base_layer()
        if isinstance(base, nn.Linear) and not (layer.lora_variant or isinstance(layer, ParamWrapper)):
            _round_once(layer, adapter)
        elif in_float32:
            continue
        elif isinstance(layer, ParamWrapper):
            layer.forward = partial(_stacked_layer, layer, adapter, index)
        elif isinstance(base, nn.Linear | Conv1D):
            _round_once(layer, adapter)
    for wrapper in model.modules():
        if isinstance(wrapper, ModulesToSaveWrapper) and not in_float32:
            _train_in_float32(wrapper.modules_to_save[adapter], dtype)


def freeze_beside(linear: nn.Linear, down: Tensor, up: Tensor) -> None:
    """Keeps the update `up` @ `down` as a frozen term beside a 4-bit weight, since merging would quantise it away."""
    if hasattr(linear, "frozen_down"):
        down = torch.cat([linear.get_buffer("frozen_down"), down])
        up = torch.cat([linear.get_buffer("frozen_up"), up], dim=1)
    linear.register_buffer("frozen_down", down, persistent=False)
    linear.register_buffer("frozen_up", up, persistent=False)
    _take_updates(linear)
