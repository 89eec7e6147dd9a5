"""Runs stock decoder classes with diffusion attention patterns, through transformers' attention registry.

A forward pass is handed an `Attend`, which every layer calls. The stock causal mask and cache are never built.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rl_dlm.models.cpu_attention import attention_by_products, suits_products

IMPLEMENTATION = "rl_dlm"

# All but cuDNN's, which torch prefers on an H100, and which takes 0.1 to 0.5 s to plan each shape that it meets.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


class Attend(Protocol):
    """Computes one layer's attention. The implementation decides which keys each query sees."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [tokens, heads, head_width] tensors, rows end to end, and returns [tokens, heads * head_width]."""


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    return attend(module.layer_idx, q, k, v, scaling).view(query.transpose(1, 2).shape), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Computes attention on [rows, heads, length, head_width] tensors. Call it inside `sdpa_kernel(KERNELS)`."""
    if suits_products(query, key):
        return attention_by_products(query, key, value, mask, scale)
    return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean attention mask into an additive one: 0 where `visible`, and the dtype's minimum elsewhere.

    Call it once a forward pass: given a boolean mask, every layer would keep a float copy for the backward pass.
    """
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def fold_heads(query: Tensor, kv_heads: int, places: Tensor) -> Tensor:
    """Gathers [tokens, heads, head_width] queries into [kv_heads, places, heads / kv_heads, head_width].

    Heads that share keys can then be read as extra queries. Not every fused kernel takes grouped heads together with a
    mask, and repeating the keys would copy them.
    """
    return torch.unflatten(query, 1, (kv_heads, -1)).transpose(0, 1).index_select(1, places)


class Dense:
    """Computes attention in `rows` rows of one length, under `visible` [rows or 1, queries or 1, keys] or no mask."""

    def __init__(self, visible: Tensor | None, rows: int) -> None:
        self.visible, self.rows = visible, rows
        self.mask: Tensor | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.mask is None and self.visible is not None:
            self.mask = additive(self.visible[:, None], value.dtype)
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        q, k, v = (states.unflatten(0, (self.rows, -1)).transpose(1, 2) for states in (query, key, value))
        with sdpa_kernel(KERNELS):
            return attention(q, k, v, self.mask, scale).transpose(1, 2).reshape(len(query), -1)


class ByWindow:
    """Gives each layer the attention that `make` builds for its sliding window, which is None in a full layer."""

    def __init__(self, windows: Sequence[int | None], make: Callable[[int | None], Attend]) -> None:
        made = {window: make(window) for window in set(windows)}
        self.layers = [made[window] for window in windows]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.layers[layer](layer, query, key, value, scale)
