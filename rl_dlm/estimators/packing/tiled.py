"""Computes sparse attention over one packed row, tile by tile, so that the cost is not quadratic in its length."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rl_dlm.models.attention import KERNELS, additive, attention, fold_heads
from rl_dlm.models.transfers import upload

Tile = tuple[np.ndarray, np.ndarray]
"""The places of some queries, and of the keys that they may see."""
Shape = tuple[int, int, int]
"""A padded call's tiles, keys and queries."""

# About what one more attention call costs, in (query, key) pairs. A GPU waits while the host launches it.
CPU_PAIRS_A_CALL, GPU_PAIRS_A_CALL = 2**10, 2**20


def _joined(one: Shape, other: Shape) -> Shape:
    return one[0] + other[0], max(one[1], other[1]), max(one[2], other[2])


def share_calls(tiles: Sequence[Tile], pairs_a_call: int) -> list[list[Tile]]:
    """Divides the tiles into padded attention calls. Two calls become one where the padding costs less than a call."""
    by_shape: dict[tuple[int, int], list[Tile]] = {}
    for tile in tiles:
        by_shape.setdefault((len(tile[1]), len(tile[0])), []).append(tile)
    calls = [by_shape[shape] for shape in sorted(by_shape)]
    shapes: list[Shape] = [(len(by_shape[shape]), *shape) for shape in sorted(by_shape)]

    def added(first: int) -> int:
        one, other = shapes[first : first + 2]
        return prod(_joined(one, other)) - prod(one) - prod(other)

    while len(calls) > 1 and added(first := min(range(len(calls) - 1), key=added)) <= pairs_a_call:
        calls[first] += calls.pop(first + 1)
        shapes[first] = _joined(shapes[first], shapes.pop(first + 1))
    return calls


def _padded(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Pads the rows with zeros to one [rows, longest] array, and returns it with a mask of its real entries."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(real.shape, dtype=np.int64)
    padded[real] = np.concatenate(rows)
    return padded, real


class _Call(NamedTuple):
    tiles: int
    visible: Tensor | None  # [tiles, queries, keys]


class Tiled:
    """Attends in tiles, of which every position is a query of exactly one.

    `sees(queries, keys)` takes broadcastable index arrays and says which pairs attend.
    """

    def __init__(
        self, tiles: Sequence[Tile], sees: Callable[[np.ndarray, np.ndarray], np.ndarray], device: torch.device
    ) -> None:
        self.calls: list[_Call] = []
        self.masks: list[Tensor | None] = []
        all_queries, all_keys, all_real = [], [], []
        for call in share_calls(tiles, CPU_PAIRS_A_CALL if device.type == "cpu" else GPU_PAIRS_A_CALL):
            queries, real_queries = _padded([tile[0] for tile in call])
            keys, real_keys = _padded([tile[1] for tile in call])
            visible = sees(queries[:, :, None], keys[:, None, :]) & real_keys[:, None, :]
            visible[~real_queries] = True
            self.calls.append(_Call(len(call), None if visible.all() else upload(visible, device)))
            all_queries.append(queries.ravel())
            all_keys.append(keys.ravel())
            all_real.append(real_queries.ravel())
        self.query_counts, self.key_counts = [len(q) for q in all_queries], [len(k) for k in all_keys]
        queries, real = np.concatenate(all_queries), np.flatnonzero(np.concatenate(all_real))
        self.queries = upload(queries, device)
        self.keys = upload(np.concatenate(all_keys), device)
        self.unpack = upload(real[np.argsort(queries[real])], device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        kv_heads, head_width = key.shape[1:]
        repeats = query.shape[1] // kv_heads
        self.masks = self.masks or [
            None if visible is None else additive(visible.repeat_interleave(repeats, 1)[:, None], value.dtype)
            for _, visible in self.calls
        ]
        queries = fold_heads(query, kv_heads, self.queries).split(self.query_counts, 1)
        keys, values = (states.index_select(0, self.keys).split(self.key_counts) for states in (key, value))
        outputs = []
        for (tiles, _), mask, q, k, v in zip(self.calls, self.masks, queries, keys, values, strict=True):
            q = q.view(kv_heads, tiles, -1, head_width).transpose(0, 1)
            k, v = (states.view(tiles, -1, kv_heads, head_width).transpose(1, 2) for states in (k, v))
            with sdpa_kernel(KERNELS):
                output = attention(q, k, v, mask, scale).transpose(1, 2)
            outputs.append(output.reshape(-1, repeats, kv_heads, head_width).transpose(1, 2))
        return torch.cat(outputs).index_select(0, self.unpack).flatten(1)
