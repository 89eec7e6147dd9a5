"""Estimates a run's seconds. The host queues operations while the GPU works, so a phase takes the longer of the two."""

import torch

from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.dry_run.gpus import Gpu
from rl_dlm.training.dry_run.host import host_seconds
from rl_dlm.training.dry_run.workload import Phase, evaluation_count

UTILISATION = 0.4  # of a GPU's dense bfloat16 rate
# What a kernel's launch is taken to add to an operation, where there is no GPU to time it on.
LAUNCH_SECONDS = 4e-6


def phase_seconds(
    phases: dict[str, Phase], operations: dict[str, float], weight_bytes: float, gpu: Gpu
) -> dict[str, dict[str, float]]:
    """Returns the `gpu`'s and the `host`'s seconds in each phase. `operations` are those of one pass of each."""
    has_gpu = torch.cuda.is_available()
    timed, launch = host_seconds(torch.device("cuda" if has_gpu else "cpu")), 0 if has_gpu else LAUNCH_SECONDS
    seconds = {}
    for name, (flops, passes) in phases.items():
        each = launch + (timed.update if name == "update" else timed.sampling)
        # A pass over few positions takes as long as reading the weights does.
        own = max(flops / (UTILISATION * gpu.flops), passes * weight_bytes / gpu.bytes_per_second)
        seconds[name] = {"gpu": own, "host": passes * operations.get(name, 0) * each}
    return seconds


def hours(seconds: dict[str, dict[str, float]], config: TrainingConfig) -> float:
    rollout, update, evaluation = (max(seconds[name].values()) for name in ("rollout", "update", "evaluation"))
    return (config.max_steps * (rollout + update) + evaluation_count(config) * evaluation) / 3600
