"""Runs stock decoder classes with diffusion attention patterns, through transformers' attention registry.

A forward pass is handed an `Attend`, which every layer calls. The stock causal mask and cache are never built.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rl_dlm.models.transfers import upload

IMPLEMENTATION = "rl_dlm"

# Tiles whose sides round up to the same multiple of this share one padded attention call.
TILE_ROUNDING = 64
# All but cuDNN's, which torch prefers on an H100, and which takes 0.1 to 0.5 s to plan each shape that it meets.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


class Attend(Protocol):
    """Computes one layer's attention. The implementation decides which keys each query sees."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [batch, heads, length, head_width] tensors, and returns [batch, length, heads, head_width]."""


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value, scaling).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Computes attention on [batch, heads, length, head_width] tensors, with one of `KERNELS`."""
    with sdpa_kernel(KERNELS):
        return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean attention mask into an additive one: 0 where `visible`, and the dtype's minimum elsewhere.

    Call it once a forward pass: given a boolean mask, every layer would keep a float copy for the backward pass.
    """
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


class Dense:
    """Computes attention under one dense mask, `visible` [batch or 1, length or 1, length]. None allows every pair."""

    def __init__(self, visible: Tensor | None) -> None:
        self.visible = visible
        self.mask: Tensor | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.mask is None and self.visible is not None:
            self.mask = additive(self.visible[:, None], value.dtype)
        # Not every fused kernel takes grouped heads together with a mask.
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        return attention(query, key, value, self.mask, scale).transpose(1, 2)


class ByWindow:
    """Gives each layer the attention that `make` builds for its sliding window, which is None in a full layer."""

    def __init__(self, windows: Sequence[int | None], make: Callable[[int | None], Attend]) -> None:
        made = {window: make(window) for window in set(windows)}
        self.layers = [made[window] for window in windows]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.layers[layer](layer, query, key, value, scale)


def _padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Pads the rows with zeros to one [rows, longest] array, and returns it with a mask of its real entries."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(real.shape, dtype=np.int64)
    padded[real] = np.concatenate(rows)
    return padded, real


class Tiled:
    """Computes sparse attention over one packed row, tile by tile, so that the cost is not quadratic in its length.

    A tile is a pair of index arrays, queries and the keys that they may see. Every position is a query of exactly one
    tile. `sees(queries, keys)` takes broadcastable index arrays and says which pairs attend.
    """

    def __init__(
        self,
        tiles: Sequence[tuple[np.ndarray, np.ndarray]],
        sees: Callable[[np.ndarray, np.ndarray], np.ndarray],
        device: torch.device,
    ) -> None:
        buckets = defaultdict(list)
        for queries, keys in tiles:
            buckets[(len(queries) - 1) // TILE_ROUNDING, (len(keys) - 1) // TILE_ROUNDING].append((queries, keys))
        self.buckets: list[tuple[int, Dense]] = []
        all_queries, all_keys, all_real = [], [], []
        for bucket in buckets.values():
            queries, real_queries = _padded([tile[0] for tile in bucket])
            keys, real_keys = _padded([tile[1] for tile in bucket])
            visible = sees(queries[:, :, None], keys[:, None, :]) & real_keys[:, None, :]
            visible[~real_queries] = True
            self.buckets.append((len(bucket), Dense(None if visible.all() else upload(visible, device))))
            all_queries.append(queries.ravel())
            all_keys.append(keys.ravel())
            all_real.append(real_queries.ravel())
        self.query_counts, self.key_counts = [len(q) for q in all_queries], [len(k) for k in all_keys]
        queries, real = np.concatenate(all_queries), np.flatnonzero(np.concatenate(all_real))
        self.queries = upload(queries, device)
        self.keys = upload(np.concatenate(all_keys), device)
        self.unpack = upload(real[np.argsort(queries[real])], device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def gather(states: Tensor, index: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
            return states.squeeze(0).transpose(0, 1).index_select(0, index).split(counts)

        by_bucket = zip(
            gather(query, self.queries, self.query_counts),
            gather(key, self.keys, self.key_counts),
            gather(value, self.keys, self.key_counts),
            strict=True,
        )
        outputs = []
        for (tiles, dense), qkv in zip(self.buckets, by_bucket, strict=True):
            q, k, v = (states.unflatten(0, (tiles, -1)).transpose(1, 2) for states in qkv)
            outputs.append(dense(layer, q, k, v, scale).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.unpack)[None]
