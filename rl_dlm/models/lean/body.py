"""Puts the lean layers in the place of a stock body's forward pass. Its modules, names and weights stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_dlm.models.attention import Attend
from rl_dlm.models.lean.frozen import frozen_layer
from rl_dlm.models.lean.layer import Layer
from rl_dlm.models.lean.rotary import Rotary

LEAN_TYPES = ("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "glm4_moe")


def _norm(norm: Any, states: Tensor) -> Tensor:
    """Computes the stock RMS norm with torch's own, which is one kernel on a GPU and keeps no float32 copy there."""
    weight = norm.weight
    return torch.rms_norm(states.to(weight.dtype), weight.shape, weight, norm.variance_epsilon)


def _forward(body: Any, *inputs: Any, **options: Any) -> Any:
    """Runs a diffusion pass, or the stock one for a caller who uses the backbone as a plain transformers model."""
    if "attend" not in options:
        return type(body).forward(body, *inputs, **options)
    return (_states(body, *(options[name] for name in ("inputs_embeds", "position_ids", "attend", "needed"))),)


def _states(body: Any, inputs: Tensor, positions: Tensor, attend: Attend, needed: Tensor | None) -> Tensor:
    with_gradient, last = torch.is_grad_enabled(), len(body.layers) - 1
    states = (inputs if with_gradient else inputs.detach()).flatten(0, 1)
    rotary = Rotary.of(body, states, positions.expand(inputs.shape[:2]).flatten())
    frozen = None if with_gradient else body.frozen_layers
    for index, stock in enumerate(body.layers):
        layer = frozen[index] if frozen else Layer.of(stock)
        run = partial(layer, rotary=rotary, attend=attend, needed=needed if index == last else None)
        if with_gradient and stock.training and stock.gradient_checkpointing:
            states = stock._gradient_checkpointing_func(run, states)  # where transformers puts the recipe's options
        else:
            states = run(states)
    return body.norm(states).view(inputs.shape)


def make_lean(body: Any) -> None:
    """Makes the body run lean layers, if it is of one of `LEAN_TYPES`."""
    if body.config.model_type not in LEAN_TYPES:
        return
    for module in body.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = partial(_norm, module)
    body.forward, body.frozen_layers = partial(_forward, body), None


@contextmanager
def frozen(body: Any, dtype: torch.dtype) -> Iterator[None]:
    """Makes a lean body's passes without a gradient run on frozen layers. The weights must stay whole and unchanged."""
    if not hasattr(body, "frozen_layers"):
        yield
        return
    try:
        body.frozen_layers = [frozen_layer(stock, dtype) for stock in body.layers]
        with torch.inference_mode():  # which tracks no views or versions
            yield
    finally:
        body.frozen_layers = None
