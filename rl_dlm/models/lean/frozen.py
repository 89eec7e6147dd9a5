"""A decoder layer for sampling, which reads weights that stay as they are: no module is called, and products are fused.

Queries, keys and values are one product, and so are the MLP's gate and up projections. Their matrices are laid side by
side in memory, in place of the separate ones, so nothing is held twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_dlm.models.attention import Attend
from rl_dlm.models.lean.layer import Layer
from rl_dlm.models.lean.rotary import Rotary


class Dtypes(NamedTuple):
    """Holds the dtype of the weights and the residual states, and that of products, which autocast may lower."""

    stored: torch.dtype
    computed: torch.dtype


def _base(module: Any) -> Any:
    return module.base_layer if type(module) is LoraLinear and module.disable_adapters else module


def _are_plain(modules: Sequence[Any], dtypes: Dtypes) -> bool:
    """Whether each of these modules now computes with one whole, dense matrix of the model's dtype, and no more."""
    bases = map(_base, modules)
    return all(type(base) is nn.Linear and base.weight.numel() and base.weight.dtype == dtypes.stored for base in bases)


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


def _projection(modules: Sequence[Any], dtypes: Dtypes) -> Callable[[Tensor], Tensor]:
    """Returns the function that computes these modules' outputs, side by side."""
    layers, weight = list(map(_base, modules)), None
    if dtypes.computed != dtypes.stored:  # autocast would keep these copies too
        weight = torch.cat([layer.weight.to(dtypes.computed) for layer in layers])
    elif len(set(map(type, modules))) == 1:  # a matrix that stays must not keep a merged one, which goes, in memory
        weight = _side_by_side([layer.weight for layer in layers])
    if weight is None:
        return lambda states: torch.cat([linear(states, layer.weight, layer.bias) for layer in layers], dim=1)
    if layers[0].bias is None:
        return partial(torch.mm, mat2=weight.T)
    return partial(torch.addmm, torch.cat([layer.bias for layer in layers]).to(dtypes.computed), mat2=weight.T)


def _added_projection(module: Any, dtypes: Dtypes) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the function that adds the module's output to the residual states."""
    if (layer := _base(module)).bias is None and dtypes.computed == dtypes.stored:
        transposed = layer.weight.detach().T
        return lambda states, input: torch.addmm(states, input, transposed)
    project = _projection([module], dtypes)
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


def _attention(stock: Any, dtypes: Dtypes) -> Callable[[Tensor, Rotary, Attend], Tensor] | None:
    own = stock.self_attn
    if not _are_plain(layers := [own.q_proj, own.k_proj, own.v_proj, own.o_proj], dtypes):
        return None
    project, add_output = _projection(layers[:3], dtypes), _added_projection(layers[3], dtypes)
    index, scale, head_width, epsilon = own.layer_idx, own.scaling, own.head_dim, own.config.rms_norm_eps
    heads, kv_heads = (layer.out_features // head_width for layer in layers[:2])
    norm, norm_heads = _norm(stock.input_layernorm.weight.to(dtypes.stored), epsilon), None
    if hasattr(own, "q_norm"):  # the values are normalised too, and dropped: a GPU would first copy a slice
        gains = [own.q_norm.weight.expand(heads, -1), own.k_norm.weight.expand(2 * kv_heads, -1)]
        norm_heads = _norm(torch.cat(gains).to(dtypes.stored), epsilon)

    def attention(states: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        projected = project(norm(states)).view(-1, heads + 2 * kv_heads, head_width)
        query, key = rotary((norm_heads(projected) if norm_heads else projected)[:, :-kv_heads], (heads, kv_heads))
        return add_output(states, attend(index, query, key, projected[:, -kv_heads:], scale))

    return attention


def _mlp(stock: Any, dtypes: Dtypes) -> Callable[[Tensor], Tensor] | None:
    own = stock.mlp
    if not (hasattr(own, "gate_proj") and _are_plain(layers := [own.gate_proj, own.up_proj, own.down_proj], dtypes)):
        return None
    project, add_output = _projection(layers[:2], dtypes), _added_projection(layers[2], dtypes)
    norm = _norm(stock.post_attention_layernorm.weight.to(dtypes.stored), own.config.rms_norm_eps)
    activation, widths = own.act_fn.forward, [layer.out_features for layer in layers[:2]]

    def mlp(states: Tensor) -> Tensor:
        gate, up = project(norm(states)).split_with_sizes(widths, 1)
        return add_output(states, activation(gate).mul_(up))

    return mlp


def frozen_layer(stock: Any, dtypes: Dtypes) -> Layer:
    """Builds the layer. A half with experts, 4 bits or a live adapter calls its modules."""
    general = Layer.of(stock)
    return Layer(_attention(stock, dtypes) or general.attention, _mlp(stock, dtypes) or general.mlp)
