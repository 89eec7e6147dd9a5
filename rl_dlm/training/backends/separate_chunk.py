"""A chunk of a scorer's pass that is cut off the loss's graph, to get a forward and a backward call of its own.

Within one backward call, autograd holds every weight's whole gradient until the last chunk has added to it. And under
ZeRO-3, torch's checkpoint holds every weight that the chunk gathers. Either would undo the sharding.
"""

from collections.abc import Callable
from typing import Any, cast

import peft
import torch
from torch import Tensor, nn

from rl_dlm.models.extra_weights import SUBMODULE_NAME


def separates_chunks(backbone: nn.Module, sharded: bool) -> bool:
    """Whether chunks are separate under DeepSpeed. `sharded` says that ZeRO-3 shards the weights."""
    if hasattr(backbone, SUBMODULE_NAME):  # a method's own weights may put one graph behind several chunks
        return False
    return sharded or not isinstance(backbone, peft.PeftModel)  # an adapter's gradient is small


class SeparateChunk:
    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self._function = function
        # Dropout draws from the global generator of its device. A GPU's module acts on the current GPU.
        self._random: Any = torch.random if device.type == "cpu" else torch.get_device_module(device)
        self._dropout_state = self._random.get_rng_state()
        with torch.no_grad():
            self.states = function().detach().requires_grad_()

    def loss(self) -> Tensor:
        """Runs the chunk again, and returns a number whose gradient is that of the loss through `states`."""
        later_state = self._random.get_rng_state()
        self._random.set_rng_state(self._dropout_state)
        states = self._function()
        self._random.set_rng_state(later_state)
        return (states * cast(Tensor, self.states.grad)).sum()
