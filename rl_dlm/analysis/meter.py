"""Seconds, positions and peak memory of a piece of work."""

import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from rl_dlm.heap import GLIBC, trim_heap
from rl_dlm.models.diffusion_lm import DiffusionLM


class Reading(NamedTuple):
    seconds: float
    """The median of the repeats."""
    seconds_range: tuple[float, float]
    positions: int
    """Through the body, forward passes only; one that is run again for the backward pass counts again."""
    head_positions: int
    peak_memory_mb: float | None
    """Above what was in use at the start."""


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _watch_memory(device: torch.device) -> Callable[[], int | None]:
    """Resets the peak, and returns the call that reads it: allocated bytes on a GPU, resident ones on Linux."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        return lambda: torch.accelerator.max_memory_allocated(device) - before
    if not GLIBC:
        return lambda: None
    trim_heap()  # freed memory that stays resident would hide new use
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_bytes("VmRSS")
    return lambda: _resident_bytes("VmHWM") - before


def measure(model: DiffusionLM, work: Callable[[], object], repeats: int) -> Reading:
    body: list[int] = []
    head: list[int] = []
    seconds = []
    peak = _watch_memory(model.device)
    with (
        model.backbone.get_input_embeddings().register_forward_hook(lambda _, x, y: body.append(x[0].numel())),
        model.backbone.get_output_embeddings().register_forward_hook(lambda _, x, y: head.append(y[..., 0].numel())),
    ):
        for repeat in range(repeats):
            started = clock(model.device)
            work()
            seconds.append(clock(model.device) - started)
            if repeat == 0:
                used = peak()
    megabytes = None if used is None else round(used / 1e6, 1)
    return Reading(median(seconds), (min(seconds), max(seconds)), sum(body) // repeats, sum(head) // repeats, megabytes)
