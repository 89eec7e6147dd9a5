"""The cached keys and values of a batch's clean text, which the sampler's canvases attend to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rl_dlm.models.attention import ByWindow, Dense
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


@dataclass(frozen=True)
class Prefix:
    """Rows are padded on the left, so a sliding layer keeps the same last columns of each."""

    model: DiffusionLM
    positions: np.ndarray  # [rows, length], negative on padding
    entries: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer, [rows, kept, kv_heads, head_width] keys and values."""

    @classmethod
    def of(cls, model: DiffusionLM, prompts: Sequence[list[int]]) -> Self:
        """Encodes each distinct prompt once."""
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        longest = max(map(len, distinct))
        ids = np.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in distinct])
        positions = np.arange(-longest, 0) + np.array(list(map(len, distinct)))[:, None]
        encoded = cls(model, positions[:, :0])._with(upload(ids, model.device), positions)
        return encoded.rows(np.array([distinct.index(tuple(prompt)) for prompt in prompts]))

    def rows(self, rows: np.ndarray) -> Self:
        if np.array_equal(rows, np.arange(len(self.positions))):
            return self
        index = upload(rows, self.model.device)
        entries = {layer: (keys[index], values[index]) for layer, (keys, values) in self.entries.items()}
        return replace(self, positions=self.positions[rows], entries=entries)

    def extended(self, ids: Tensor) -> Self:
        """Appends a finished [rows, canvas] canvas, as clean text."""
        return self._with(ids, self._next_positions(ids.shape[1]))

    def canvas_states(self, ids: Tensor, signal: Tensor | None) -> Tensor:
        """Runs the body on a noisy [rows, canvas] canvas, and returns its [rows * canvas, width] states."""
        inputs = self.model.open_block_inputs(self.model.embed(ids), signal)
        return self._run(inputs, self._next_positions(ids.shape[1]), None)

    def _next_positions(self, count: int) -> np.ndarray:
        return self.positions[:, -1:] + 1 + np.arange(count)

    def _with(self, ids: Tensor, positions: np.ndarray) -> Self:
        entries: dict[int, tuple[Tensor, Tensor]] = {}
        self._run(self.model.embed(ids), positions, entries)
        return replace(self, positions=np.concatenate([self.positions, positions], axis=1), entries=entries)

    def _visible(self, positions: np.ndarray, window: int | None, is_clean: bool) -> Tensor | None:
        """Says which of a layer's kept and new keys each new query sees: [rows, queries or 1, keys]."""
        keys = np.concatenate([self.positions[:, 1 - window if window else 0 :], positions], axis=1)[:, None]
        visible = keys >= 0
        if is_clean:
            distance = positions[:, :, None] - keys
            visible = (visible & (distance > 0) & (distance < (window or np.inf))) | (distance == 0)
        return None if visible.all() else upload(visible, self.model.device)

    def _run(self, inputs: Tensor, positions: np.ndarray, kept: dict[int, tuple[Tensor, Tensor]] | None) -> Tensor:
        """Runs [rows, new, width] inputs. They are clean text if there is a `kept`, which then gets the new entries."""
        model = self.model
        rows, is_clean = len(positions), kept is not None
        masked = ByWindow(model.windows, lambda window: Dense(self._visible(positions, window, is_clean), rows))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            key, value = (each.unflatten(0, positions.shape) for each in (key, value))
            if layer in self.entries:
                key, value = (torch.cat(pair, dim=1) for pair in zip(self.entries[layer], (key, value), strict=True))
            if kept is not None:
                first = 1 - window if (window := model.windows[layer]) else 0
                kept[layer] = key[:, first:], value[:, first:]
            return masked(layer, query, key.flatten(0, 1), value.flatten(0, 1), scale)

        return model.packed_states(inputs.flatten(0, 1), upload(positions.clip(min=0).ravel(), model.device), attend)
