"""A KV cache that is allocated once and written in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_dlm.models.attention import Attend
from rl_dlm.models.diffusion_lm import DiffusionLM


def entry_shape(config: Any) -> tuple[int, int]:
    """Returns the [kv_heads, head_width] shape of a position's key, or value, in the first layer."""
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = config.num_attention_heads
    return getattr(config, "num_key_value_heads", heads), getattr(config, "head_dim", 0) or config.hidden_size // heads


class KVCache(NamedTuple):
    """For each layer, [length + 1, rows + 1, kv_heads, head_width] keys and values.

    Positions come first, so that the strides which attention sees do not depend on the length. Padding is written to
    the spare last position, and no slice is ever the whole tensor, which a compiled step would specialise on.
    An open block's entries are provisional: later passes overwrite them.
    """

    keys: list[Tensor]
    values: list[Tensor]

    @classmethod
    def allocate(cls, model: DiffusionLM, rows: int, length: int) -> "KVCache":
        config, dtype = model.backbone.config, model.computing_dtype
        shape, layers = (length + 1, rows + 1, *entry_shape(config)), range(config.num_hidden_layers)
        return cls(*([torch.zeros(shape, dtype=dtype, device=model.device) for _ in layers] for _ in range(2)))

    @property
    def length(self) -> int:
        return self.keys[0].shape[0] - 1

    @property
    def rows(self) -> int:
        return self.keys[0].shape[1] - 1

    def fits(self, model: DiffusionLM, rows: int, length: int) -> bool:
        same_kind = (self.keys[0].device, self.keys[0].dtype) == (model.device, model.computing_dtype)
        return same_kind and rows <= self.rows and length <= self.length

    def write(self, layer: int, key: Tensor, value: Tensor, rows: Tensor, positions: Tensor) -> None:
        """Stores [tokens, kv_heads, head_width] keys and values at [tokens] rows and positions."""
        for stored, new in ((self.keys[layer], key), (self.values[layer], value)):
            stored.index_put_((positions, rows), new if new.dtype == stored.dtype else new.to(stored.dtype))

    def read(self, layer: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
        """Returns views of the leading rows' first keys and values, as [rows, kv_heads, length, head_width]."""
        keys, values = self.keys[layer], self.values[layer]
        (_, _, kv_heads, head_width), (by_position, by_row, by_head, _) = keys.shape, keys.stride()
        layout = (rows, kv_heads, length, head_width), (by_row, by_head, by_position, 1)
        return keys.as_strided(*layout), values.as_strided(*layout)

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        for stored in (*self.keys, *self.values):
            stored[:, targets] = stored[:, sources]

    def lengthen(self, length: int) -> None:
        """Makes room for `length` positions, a layer at a time, so that the cache is never held twice."""
        for layers in self if (missing := length - self.length) > 0 else ():
            for layer, stored in enumerate(layers):
                layers[layer] = torch.cat([stored, stored.new_zeros(missing, *stored.shape[1:])])

    def recording(self, attend: Attend, tokens: Tensor, rows: Tensor, positions: Tensor) -> Attend:
        """Wraps `attend` to store the pass's `tokens` at `rows` and `positions`. One token may go to many rows."""

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self.write(layer, key[tokens], value[tokens], rows, positions)
            return attend(layer, query, key, value, scale)

        return record
