"""A decoder layer that calls the stock layer's projections and norms, so adapters, 4 bits and ZeRO-3 all apply."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_dlm.models.attention import Attend
from rl_dlm.models.lean.rotary import Rotary


class Layer(NamedTuple):
    """Holds a layer's two halves. Each takes [tokens, width] states, and returns them with its output added."""

    attention: Callable[[Tensor, Rotary, Attend], Tensor]
    mlp: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, stock: Any) -> "Layer":
        return cls(partial(_attention, stock), partial(_mlp, stock))

    def run(self, states: Tensor, rotary: Rotary, attend: Attend, needed: Tensor | None) -> Tensor:
        """Runs the layer, and its MLP only at the `needed` places if they are given."""
        states = self.attention(states, rotary, attend)
        if needed is None:
            return self.mlp(states)
        return states.index_copy(0, needed, self.mlp(states.index_select(0, needed)))


def _attention(stock: Any, states: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
    own, normed = stock.self_attn, stock.input_layernorm(states)
    query, key, value = (
        projection(normed).unflatten(1, (-1, own.head_dim)) for projection in (own.q_proj, own.k_proj, own.v_proj)
    )
    if hasattr(own, "q_norm"):
        query, key = own.q_norm(query), own.k_norm(key)
    query, key = rotary(torch.cat([query, key], dim=1), (query.shape[1], key.shape[1]))
    return states + own.o_proj(attend(own.layer_idx, query, key, value, own.scaling))


def _mlp(stock: Any, states: Tensor) -> Tensor:
    return states + stock.mlp(stock.post_attention_layernorm(states)[None]).squeeze(0)
