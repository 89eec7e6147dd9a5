"""Measures a step's speed and a run's peak memory, without waiting for the device."""

import resource
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rl_dlm.estimators.plan import Plan
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.training.metrics.flops import FlopCounter

GB = 1e9


class Usage(NamedTuple):
    """Counts what one rank did in a step."""

    sampled_tokens: int
    trained_tokens: int
    rollout_flops: float
    update_flops: float
    peak_bytes: int


def peak_bytes(device: torch.device) -> int:
    """Returns the most that this process has held: in tensors on an accelerator, and resident on a CPU."""
    if device.type == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.accelerator.max_memory_allocated(device)


@dataclass
class UsageMeter:
    """Adds up the work of a step. The worker tells it of rollouts, and the objective of plans."""

    counter: FlopCounter
    counts_flops: bool
    """False where only a method's own weights are trained, whose work the counter does not know."""

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.sampled_tokens, self.trained_tokens, self.rollout_flops, self.update_flops = 0, 0, 0.0, 0.0

    def add_rollouts(self, rollouts: Sequence[Rollout], sampling: SamplingConfig) -> None:
        self.sampled_tokens += sum(len(rollout.response_ids) for rollout in rollouts)
        self.rollout_flops += self.counter.of_rollouts(rollouts, sampling)

    def add_scoring(self, plans: Sequence[Plan]) -> None:
        self.rollout_flops += self.counter.of_scoring(plans)

    def add_update(self, plans: Sequence[Plan], with_reference: bool = False) -> None:
        self.trained_tokens += sum(len(plan.response) for plan in plans)
        if self.counts_flops:
            self.update_flops += self.counter.of_update(plans)
            self.update_flops += self.counter.of_scoring(plans) if with_reference else 0

    def read(self) -> Usage:
        peak = peak_bytes(self.counter.policy.device)
        return Usage(self.sampled_tokens, self.trained_tokens, self.rollout_flops, self.update_flops, peak)


def usage_metrics(usages: Sequence[Usage], step: Mapping[str, float]) -> dict[str, float]:
    """Returns a step's rates, from every rank's usage and the step's `seconds/` metrics."""
    total, metrics = Usage(*map(sum, zip(*usages, strict=True))), {}
    if "seconds/rollout" not in step:
        metrics["tokens_per_second"] = total.trained_tokens / step["seconds/update"]
    elif total.sampled_tokens and step["seconds/rollout"]:
        metrics["tokens_per_second"] = total.sampled_tokens / step["seconds/rollout"]
    if flops := total.rollout_flops + total.update_flops:
        metrics["flops_per_second"] = flops / len(usages) / step_seconds(step)
        metrics["flops_per_second/update"] = total.update_flops / len(usages) / step["seconds/update"]
    return metrics | {"peak_memory_gb": max(usage.peak_bytes for usage in usages) / GB}


def step_seconds(step: Mapping[str, float]) -> float:
    return sum(step.get(f"seconds/{phase}", 0) for phase in ("rollout", "reward", "update"))


@contextmanager
def timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    """Adds the time that the block takes to `seconds[name]`."""
    started = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - started
