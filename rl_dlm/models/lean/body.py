"""Runs a stock body's weights through lean layers. Its modules and names stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_dlm.models.attention import Attend
from rl_dlm.models.lean.frozen import Dtypes, frozen_layer
from rl_dlm.models.lean.layer import Layer
from rl_dlm.models.lean.rotary import Rotary

LEAN_TYPES = ("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "glm4_moe")


def _norm(norm: Any, states: Tensor) -> Tensor:
    """Computes the stock RMS norm with torch's own, which is one kernel on a GPU and keeps no float32 copy there."""
    weight = norm.weight
    return torch.rms_norm(states.to(weight.dtype), weight.shape, weight, norm.variance_epsilon)


class LeanBody:
    """Stands in for the forward pass of a body that is of one of `LEAN_TYPES`."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self._frozen: list[Layer] | None = None
        for module in stock.modules():
            if hasattr(module, "variance_epsilon"):
                module.forward = partial(_norm, module)  # in the module, whose hooks gather it under ZeRO-3

    def __call__(self, inputs: Tensor, positions: Tensor, attend: Attend, needed: Tensor | None) -> Tensor:
        """Turns [batch, length, width] embeddings at [batch or 1, length] positions into final states."""
        with_gradient, last = torch.is_grad_enabled(), len(self.stock.layers) - 1
        states = (inputs if with_gradient else inputs.detach()).flatten(0, 1)
        rotary = Rotary.of(self.stock, states, positions.expand(inputs.shape[:2]).flatten())
        for index, stock in enumerate(self.stock.layers):
            layer = self._frozen[index] if self._frozen and not with_gradient else Layer.of(stock)
            run = partial(layer.run, rotary=rotary, attend=attend, needed=needed if index == last else None)
            if with_gradient and stock.training and stock.gradient_checkpointing:
                states = stock._gradient_checkpointing_func(run, states)  # where transformers puts its options
            else:
                states = run(states)
        return self.stock.norm(states).view(inputs.shape)

    @contextmanager
    def frozen(self, dtypes: Dtypes) -> Iterator[None]:
        """Makes passes run on frozen layers. The weights must stay whole and unchanged."""
        try:
            with torch.inference_mode(False), torch.no_grad():  # weights that are moved must still train
                self._frozen = [frozen_layer(stock, dtypes) for stock in self.stock.layers]
            # Inference mode tracks no views or versions, but in it autocast would cast the head in every pass.
            with torch.inference_mode() if dtypes.computed == dtypes.stored else nullcontext():
                yield
        finally:
            self._frozen = None
