"""Counts operations, and times what each costs the host, on a model so narrow that its arithmetic takes no time."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rl_dlm.episodes.generate import generate
from rl_dlm.estimators.likelihood import estimate_log_likelihood
from rl_dlm.models.activation_checkpointing import checkpoint_activations
from rl_dlm.models.checkpoints.shapes import random_model
from rl_dlm.models.lora import add_lora
from rl_dlm.recipe.sampling import SamplingConfig

NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"head_dim": 8, "vocab_size": 16}
LAYERS, TIMINGS = 12, 3


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in (values if isinstance(values, tuple | list) else [values]) if isinstance(each, Tensor)]


class Operations(TorchDispatchMode):
    """Counts the operators that write to memory, each of which a GPU must launch. Views and allocations are free."""

    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        given = [tensor.untyped_storage() for tensor in _tensors(args[:1])]
        makes = any(tensor.untyped_storage() not in given for tensor in _tensors(result))
        self.operations += func._schema.is_mutable or (makes and "empty" not in func.name())
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class HostSeconds(NamedTuple):
    """Holds the host's seconds for one operation, with its share of the Python around it."""

    sampling: float
    update: float


def _seconds_an_operation(work: Callable[[], object]) -> float:
    with Operations() as counted:  # this first call also sets kernels up
        work()
    seconds = []
    for _ in range(TIMINGS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds) / counted.operations  # other jobs on this machine can only add to a time


@cache
def host_seconds(device: torch.device) -> HostSeconds:
    """Times the real sampler, and the real scorer with LoRA and checkpointing, in this process on this device."""
    with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device], device_type=device.type):
        model = random_model("SDAR-8B", "float32", device, LAYERS, NARROW)
    model.spec = model.spec.model_copy(update={"mask_id": 0, "stop_ids": (1,)})
    prompts, config = [[2] * 4], SamplingConfig(max_new_tokens=8, stop_at_eos=False)
    sampling = _seconds_an_operation(lambda: generate(model, prompts, config, samples=2))
    add_lora(model, peft.LoraConfig(r=4))
    checkpoint_activations(model.backbone)
    model.train().switch_dropout_off()
    update = _seconds_an_operation(lambda: estimate_log_likelihood(model, prompts, [[2] * 8]).sum().backward())
    return HostSeconds(sampling, update)
