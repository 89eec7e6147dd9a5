"""One row that holds many segments of text, with repeated position ids. Attention keeps them apart."""

import numpy as np
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload

# Queries are cut into tiles of about this many, so that each tile skips the keys that none of its queries sees.
TILE_QUERIES = 256
CONTEXT = -1  # in place of a view's number: clean text, or a refresh pass


class Row:
    def __init__(self) -> None:
        self.length = 0
        self.ids: list[np.ndarray] = []
        self.segments: list[tuple[int, int, int]] = []  # first position, view's number, a block border
        self.tiles: list[tuple[np.ndarray, np.ndarray]] = []

    def append(self, ids: np.ndarray, start: int, is_view: bool, border: int = 0) -> np.ndarray:
        """Appends a segment whose first position is `start`, and returns its places in the row."""
        self.segments.append((start, len(self.ids) if is_view else CONTEXT, border))
        self.ids.append(ids)
        self.length += len(ids)
        return np.arange(self.length - len(ids), self.length)

    def by_place(self) -> tuple[np.ndarray, ...]:
        """Returns each place's position, and its segment's first position, view's number and border: four [length]."""
        lengths = np.array([len(ids) for ids in self.ids])
        start, view, border = np.repeat(np.array(self.segments, dtype=np.int32), lengths, axis=0).T
        position = start + np.arange(self.length) - np.repeat(lengths.cumsum() - lengths, lengths)
        return position.astype(np.int32), start, view, border

    def embedded(self, model: DiffusionLM) -> Tensor:
        return model.embed(upload(np.concatenate(self.ids), model.device).long())
