"""One pass of a decoder's body while sampling. Its shapes are buckets, and all lengths are data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rl_dlm.models.attention import KERNELS, Attend, additive, attention, fold_heads
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.batch import DecodeBatch
from rl_dlm.rollout.buckets import NoBuckets
from rl_dlm.rollout.cache import KVCache


def ragged_range(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lays ranges end to end. Returns, for each element, the range that it is from, and its value."""
    lengths = ends - starts
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - (lengths.cumsum() - ends)[rows]


class PackedPass(NamedTuple):
    """Several rows' tokens, end to end. Only attention sees them as a padded [rows, queries] grid.

    With a `cache`, a row attends to what the cache holds of it. Without one, the pass holds each row whole.
    """

    inputs: Tensor  # [tokens, width] embeddings
    positions: Tensor  # [tokens]
    grid: Tensor  # [rows, queries]: the token in each cell
    rows: Tensor  # [tokens]: each token's cell
    columns: Tensor  # [tokens]
    key_positions: Tensor  # [keys]
    limits: Tensor | None  # [rows, queries or 1]: the first position that a query does not see. None hides nothing.
    cache: KVCache | None
    cache_positions: Tensor | None  # [tokens]

    def __call__(self, model: DiffusionLM, needed: Tensor) -> Tensor:
        """Runs the body, and returns the [needed, width] states of these tokens."""
        return self.run(model, needed, self.attend())

    def run(self, model: DiffusionLM, needed: Tensor, attend: Attend) -> Tensor:
        with sdpa_kernel(KERNELS):  # once, since it takes as long as several operations
            return model.packed_states(self.inputs, self.positions, attend, needed)[needed]

    def attend(self) -> Attend:
        mask, cells = None, self.grid.flatten()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            nonlocal mask
            keys, values = self._keys_and_values(layer, key, value)
            rows, kv_heads, _, head_width = keys.shape
            repeats = query.shape[1] // kv_heads
            if mask is None and self.limits is not None:
                limits = self.limits if self.limits.shape[1] == 1 else self.limits.repeat_interleave(repeats, 1)
                mask = additive(self.key_positions < limits[:, None, :, None], values.dtype)
            query = query if query.dtype == values.dtype else query.to(values.dtype)
            queries = fold_heads(query, kv_heads, cells).view(kv_heads, rows, -1, head_width)
            output = attention(queries.transpose(0, 1), keys, values, mask, scale)
            return torch.unflatten(output, 2, (-1, repeats))[self.rows, :, self.columns].flatten(1)

        return attend

    def _on_grid(self, states: Tensor) -> Tensor:
        """Gathers [tokens, heads, head_width] states into [rows, heads, queries, head_width]."""
        return states[self.grid].transpose(1, 2)

    def _keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.cache is None or self.cache_positions is None:
            return self._on_grid(key.to(value.dtype)), self._on_grid(value)
        self.cache.write(layer, key, value, self.rows, self.cache_positions)
        return self.cache.read(layer, self.grid.shape[0], self.key_positions.shape[0])


def pack(
    model: DiffusionLM, batch: DecodeBatch, rows: np.ndarray, first: np.ndarray, last: np.ndarray, cache: KVCache | None
) -> PackedPass:
    """Packs the positions from `first` up to `last` of these rows. With a cache, they must be the leading rows."""
    buckets, progress = batch.buckets, batch.progress[rows]
    row, positions = ragged_range(first, last)
    columns, tokens = positions - first[row], buckets.tokens(len(row))
    if model.spec.block_causal:
        limit = positions + 1 + (progress["start"][row] - positions - 1) % batch.block_size
        if model.spec.causal_prefix:
            limit = np.where(positions < progress["start"][row], positions + 1, limit)
    else:
        limit = progress["canvas_end"][row]
    keys = buckets.length(int(limit.max()))
    queries = keys if cache is None else buckets.width(int(columns.max()) + 1)
    grid = np.zeros((buckets.rows(len(rows)), queries), np.int64)
    grid[row, columns] = np.arange(len(row))
    limits = np.full((len(grid), queries if model.spec.block_causal else 1), keys)
    limits[row, columns % limits.shape[1]] = limit
    hides_nothing = isinstance(buckets, NoBuckets) and limit.min() == keys

    def padded(values: np.ndarray, padding: int = 0) -> Tensor:
        return batch.to_device(np.concatenate([values, np.full(tokens - len(values), padding)]))

    position_ids = padded(positions)
    return PackedPass(
        # Activation checkpointing makes the embeddings ask for a gradient, even here.
        inputs=model.embed(batch.tokens[padded(rows[row]), position_ids]).detach(),
        positions=position_ids,
        grid=batch.to_device(grid),
        rows=padded(row),
        columns=padded(columns),
        key_positions=torch.arange(keys, device=batch.device),
        limits=None if hides_nothing else batch.to_device(limits),
        cache=cache,
        cache_positions=None if cache is None else padded(positions, cache.length),
    )
