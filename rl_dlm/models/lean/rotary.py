"""Rotary position embeddings, with the factors made once a pass, and queries and keys rotated together."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """Holds a pass's factors. A head's channel i is paired with the one half a rotated width further on."""

    cos: Tensor  # [tokens, 1, 2, pairs]
    sin: Tensor  # [tokens, 1, 2, pairs], negated for the first of each pair
    query_scale: Tensor | None  # [tokens, 1, 1]

    @classmethod
    def of(cls, body: Any, states: Tensor, positions: Tensor) -> "Rotary":
        """Takes the angles of [tokens] positions from the stock body, which knows each way of scaling them."""
        cos, sin = (each.view(len(positions), 1, 2, -1) for each in body.rotary_emb(states, positions[None]))
        settings, query_scale = body.config.rope_parameters, None
        if beta := settings.get("llama_4_scaling_beta"):
            periods = positions[:, None, None] // settings["original_max_position_embeddings"]
            query_scale = (1 + beta * periods.log1p()).to(cos.dtype)
        return cls(cos, torch.cat([-sin[:, :, :1], sin[:, :, 1:]], dim=2), query_scale)

    def __call__(self, heads: Tensor, counts: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Rotates [tokens, heads + kv_heads, head_width] states, and splits them into these `counts` of heads."""
        width = 2 * self.cos.shape[-1]
        if width == heads.shape[-1]:
            rotated = self._rotate(heads)
        else:
            first, rest = heads.split_with_sizes([width, heads.shape[-1] - width], -1)
            rotated = torch.cat([self._rotate(first), rest], dim=-1)
        query, key = rotated.split_with_sizes(counts, 1)
        return query if self.query_scale is None else query * self.query_scale, key

    def _rotate(self, heads: Tensor) -> Tensor:
        halves = torch.unflatten(heads, -1, (2, -1))
        return torch.addcmul(halves * self.cos, halves.flip(-2), self.sin).flatten(-2)
