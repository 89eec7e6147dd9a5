"""A decoder layer for sampling, which reads weights that stay as they are: no module is called, and products are fused.

Queries, keys and values are one product, and so are the MLP's gate and up projections. Their matrices are laid side by
side in memory, in place of the separate ones, so nothing is held twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_dlm.models.attention import Attend
from rl_dlm.models.lean.layer import Layer
from rl_dlm.models.lean.rotary import Rotary


def _plain(*modules: Any) -> list[nn.Linear] | None:
    """Returns the linear layers behind these modules, if each computes with one whole, dense matrix and no more."""
    bases = [each.base_layer if type(each) is LoraLinear and each.disable_adapters else each for each in modules]
    return bases if all(type(base) is nn.Linear and base.weight.numel() for base in bases) else None


def _side_by_side(weights: Sequence[Tensor]) -> Tensor | None:
    """Returns the matrices as the rows of one that shares their memory, or None if DeepSpeed holds them apart."""
    first, rows = weights[0].detach(), [len(weight) for weight in weights]
    offsets = accumulate((weight.numel() for weight in weights), initial=first.storage_offset())
    if all(
        weight.untyped_storage() is first.untyped_storage() and weight.storage_offset() == at and weight.is_contiguous()
        for weight, at in zip(weights, offsets, strict=False)
    ):
        return first.as_strided((sum(rows), first.shape[1]), (first.shape[1], 1))
    if any(hasattr(weight, "ds_id") or weight.untyped_storage().nbytes() != weight.nbytes for weight in weights):
        return None
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, joined.split(rows), strict=True):
        weight.data = part
    return joined


def _projection(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Returns the function that computes these layers' outputs, side by side, in `dtype`."""
    weights = [layer.weight for layer in layers]
    # Autocast would keep these copies too.
    weight = _side_by_side(weights) if weights[0].dtype == dtype else torch.cat([each.to(dtype) for each in weights])
    if weight is None:
        return lambda states: torch.cat([linear(states, layer.weight, layer.bias) for layer in layers], dim=1)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    return partial(torch.mm, mat2=weight.T) if bias is None else partial(torch.addmm, bias, mat2=weight.T)


def _added_projection(layer: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the function that adds the layer's output to the residual states."""
    if layer.bias is None and layer.weight.dtype == dtype:
        transposed = layer.weight.detach().T
        return lambda states, input: torch.addmm(states, input, transposed)
    project = _projection([layer], dtype)
    return lambda states, input: states + project(input)


def _norm(gain: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
    """Returns the RMS norm over the last dimension, with this gain."""
    width = gain.shape[-1]
    if gain.is_cpu:  # where torch's own is seven operations
        wide = torch.promote_types(gain.dtype, torch.float32)
        least, scaled = torch.tensor((epsilon * width) ** 0.5, dtype=wide), gain.to(wide) * width**0.5

        def norm(states: Tensor) -> Tensor:
            length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=wide)
            normed = (states / length.hypot_(least)).mul_(scaled)
            return normed if normed.dtype == gain.dtype else normed.to(gain.dtype)

        return norm
    if gain.dim() > 1:
        return lambda states: torch.rms_norm(states, (width,), None, epsilon) * gain
    return lambda states: torch.rms_norm(states, (width,), gain, epsilon)


def _attention(stock: Any, dtype: torch.dtype) -> Callable[[Tensor, Rotary, Attend], Tensor] | None:
    own = stock.self_attn
    if not (layers := _plain(own.q_proj, own.k_proj, own.v_proj, own.o_proj)):
        return None
    project, add_output = _projection(layers[:3], dtype), _added_projection(layers[3], dtype)
    index, scale, head_width, epsilon = own.layer_idx, own.scaling, own.head_dim, own.config.rms_norm_eps
    heads, kv_heads = (layer.out_features // head_width for layer in layers[:2])
    weights_dtype, norm_heads = layers[0].weight.dtype, None
    norm = _norm(stock.input_layernorm.weight.to(weights_dtype), epsilon)
    if hasattr(own, "q_norm"):  # the values are normalised too, and dropped: a GPU would first copy a slice
        gains = [own.q_norm.weight.expand(heads, -1), own.k_norm.weight.expand(2 * kv_heads, -1)]
        norm_heads = _norm(torch.cat(gains).to(weights_dtype), epsilon)

    def attention(states: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        projected = project(norm(states)).view(-1, heads + 2 * kv_heads, head_width)
        query, key = rotary((norm_heads(projected) if norm_heads else projected)[:, :-kv_heads], (heads, kv_heads))
        return add_output(states, attend(index, query, key, projected[:, -kv_heads:], scale))

    return attention


def _mlp(stock: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    own = stock.mlp
    if not (hasattr(own, "gate_proj") and (layers := _plain(own.gate_proj, own.up_proj, own.down_proj))):
        return None
    project, add_output = _projection(layers[:2], dtype), _added_projection(layers[2], dtype)
    norm = _norm(stock.post_attention_layernorm.weight.to(layers[0].weight.dtype), own.config.rms_norm_eps)
    activation, widths = own.act_fn.forward, [layer.out_features for layer in layers[:2]]

    def mlp(states: Tensor) -> Tensor:
        gate, up = project(norm(states)).split_with_sizes(widths, 1)
        return add_output(states, activation(gate).mul_(up))

    return mlp


def frozen_layer(stock: Any, dtype: torch.dtype) -> Layer:
    """Builds the layer, with products in `dtype`. A half with experts, 4 bits or a live adapter calls its modules."""
    general = Layer.of(stock)
    return Layer(_attention(stock, dtype) or general.attention, _mlp(stock, dtype) or general.mlp)
