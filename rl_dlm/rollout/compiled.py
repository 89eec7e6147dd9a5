"""The denoising step under `torch.compile`.

Its sizes are symbolic, so one compilation serves every bucket. On CUDA each bucket is then recorded as a graph, which
holds the addresses of the weights and the cache. torch has no public names for these marks.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo import mark_dynamic, mark_static_address
from torch._dynamo.exc import TorchDynamoException

from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.cache import KVCache
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.packed_pass import PackedPass
from rl_dlm.rollout.passes import Body
from rl_dlm.rollout.step import Window, denoise
from rl_dlm.rollout.unmasking import Draw

# Each model and each set of sampling rules is compiled once, and a sweep in one process would pass torch's 8.
COMPILATIONS = 256
GRAPHS = 128  # past this many shapes, torch warns
GROUPED_KERNELS = (9, 10)  # the compute capabilities with a grouped product in bfloat16: Hopper's and Blackwell's
_caches: WeakKeyDictionary[DiffusionLM, KVCache] = WeakKeyDictionary()


def lasting_cache(model: DiffusionLM, rows: int, length: int) -> KVCache:
    """Returns an empty cache at the address of the model's last one, unless that is too small."""
    if (kept := _caches.pop(model, None)) is not None:
        if kept.fits(model, rows, length):
            for tensor in (*kept.keys, *kept.values):
                tensor.zero_()
            return _caches.setdefault(model, kept)
        rows, length, kept = max(rows, kept.rows), max(length, kept.length), None
    return _caches.setdefault(model, marked(KVCache.allocate(model, rows, length)))


def marked(cache: KVCache) -> KVCache:
    """Tells the compiler that the cache stays at its address, and that its sizes may change."""
    for tensor in (*cache.keys, *cache.values):
        mark_static_address(tensor, guard=False)
        mark_dynamic(tensor, (0, 1))
    return cache


def _takes_cuda_graphs(model: DiffusionLM) -> bool:
    """A graph cannot record a wait for the host, which is how torch's grouped product runs without a native kernel."""
    if model.device.type != "cuda" or not getattr(model.backbone.config, "num_experts_per_tok", None):
        return model.device.type == "cuda"
    has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(model.device)[0] in GROUPED_KERNELS
    return has_kernel and model.dtype == torch.bfloat16


@cache
def _compiled(cuda_graphs: bool) -> Callable[..., Any]:
    options = {"triton.cudagraphs": True, "triton.cudagraph_dynamic_shape_warn_limit": GRAPHS} if cuda_graphs else None
    return torch.compile(denoise, fullgraph=True, options=options)  # type: ignore[arg-type]


def compiled_denoise(
    model: DiffusionLM, config: BaseSamplingConfig, body: Body, window: Window, counts: Tensor, head_rows: Tensor
) -> tuple[Draw, Tensor]:
    """Runs `denoise`, compiled. Its results last only until the next call."""
    assert isinstance(body, PackedPass) and body.limits is not None
    for tensor in (*body, *window, counts, head_rows):
        if isinstance(tensor, Tensor):
            mark_dynamic(tensor, 0)
    for tensor in (body.grid, body.limits) if model.spec.block_causal else (body.grid,):
        mark_dynamic(tensor, 1)
    limits = {"recompile_limit": COMPILATIONS, "accumulated_recompile_limit": COMPILATIONS}
    try:
        with dynamo_config.patch(limits):
            torch.compiler.cudagraph_mark_step_begin()
            return _compiled(_takes_cuda_graphs(model))(model, config, body, window, counts, head_rows)
    except TorchDynamoException as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"torch.compile failed on the denoising step: {cause}\nSet sampling.compile=false.") from error
