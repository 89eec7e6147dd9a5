"""The GPUs that a run can be sized for."""

from typing import NamedTuple

import torch

from rl_dlm.errors import UserError
from rl_dlm.training.metrics.usage import GB

USABLE = 0.9  # of a card's memory; the rest is for the CUDA context and fragmentation


class Gpu(NamedTuple):
    """Holds a card's memory, and its maker's figures for dense bfloat16 products and for reading memory."""

    name: str
    memory_gb: float | None
    flops: float
    bytes_per_second: float


# A name that holds another comes after it.
GPUS = [
    Gpu("H100", 85.0, 989e12, 3.35e12),
    Gpu("H200", 150.0, 989e12, 4.8e12),
    Gpu("B200", 191.0, 2250e12, 8e12),
    Gpu("A100", 85.0, 312e12, 2.04e12),
    Gpu("A100-40GB", 42.4, 312e12, 1.56e12),
    Gpu("L40S", 47.7, 362e12, 0.86e12),
    Gpu("RTX-4090", 25.3, 165e12, 1.01e12),
    Gpu("RTX-3090", 25.3, 71e12, 0.94e12),
]


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").split())


def find_gpu(name: str | None) -> Gpu:
    """Finds a card by its name or its gigabytes. With neither, it is this machine's, or else an H100.

    One that is not in `GPUS` gets an H100's rates.
    """
    if name is None:
        if not torch.cuda.is_available():
            return GPUS[0]
        own = torch.cuda.get_device_properties()
        known = [gpu for gpu in GPUS if _words(gpu.name) <= _words(own.name)]
        return (known or GPUS[:1])[-1]._replace(name=own.name, memory_gb=round(own.total_memory / GB, 1))
    if known := [gpu for gpu in GPUS if _words(gpu.name) == _words(name)]:
        return known[0]
    if name.replace(".", "", 1).isdecimal():
        return GPUS[0]._replace(name=f"{name} GB card", memory_gb=float(name))
    raise UserError(f"There is no GPU {name!r}. Give its gigabytes, or one of {', '.join(gpu.name for gpu in GPUS)}.")
