"""Measures the seconds, positions and peak memory of a function call."""

import gc
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.heap import GLIBC, trim_heap

Work = Callable[[], object]


class Reading(NamedTuple):
    turns: list[float]
    """The seconds of each repeat. The other figures are of the first."""
    positions: int | None
    """The positions through the body in forward passes. One that is run again for the backward pass counts again."""
    head_positions: int | None
    peak_memory_mb: float | None
    """The most memory in use, above what was in use at the start."""

    @property
    def seconds(self) -> float:
        return median(self.turns)

    def then(self, other: "Reading") -> "Reading":
        """Returns the reading of this work followed by the other."""
        pairs = ((self.positions, other.positions), (self.head_positions, other.head_positions))
        body, head = (None if first is None or second is None else first + second for first, second in pairs)
        peak = self.peak_memory_mb and max(self.peak_memory_mb, other.peak_memory_mb or 0)
        return Reading([sum(turn) for turn in zip(self.turns, other.turns, strict=True)], body, head, peak)

    def figures(self) -> dict[str, Any]:
        return {"seconds": self.seconds, **self._asdict()}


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


def _seconds(work: Work, device: torch.device) -> float:
    started = clock(device)
    work()
    return clock(device) - started


@contextmanager
def counting_positions(model: DiffusionLM) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the lists that get the positions of each pass of the body, and of each call of the head."""
    body: list[int] = []
    head: list[int] = []
    with (
        model.backbone.get_input_embeddings().register_forward_hook(lambda _, x, y: body.append(x[0].numel())),
        model.backbone.get_output_embeddings().register_forward_hook(lambda _, x, y: head.append(y[..., 0].numel())),
    ):
        yield body, head


def _first_reading(model: DiffusionLM, work: Work, counts: bool) -> Reading:
    peak = _watch_memory(model.device)
    with counting_positions(model) if counts else nullcontext() as counted:
        seconds = _seconds(work, model.device)
    used, (body, head) = peak(), map(sum, counted) if counted else (None, None)
    return Reading([seconds], body, head, None if used is None else round(used / 1e6, 1))


def measure(model: DiffusionLM, works: Mapping[str, Work], repeats: int, counts: bool = True) -> dict[str, Reading]:
    """Measures each work. They take turns, so that a machine whose speed drifts slows them alike.

    Positions are counted by hooks, so compiled code needs `counts` off.
    """
    readings = {name: _first_reading(model, work, counts) for name, work in works.items()}
    for _ in range(repeats - 1):
        for name, work in works.items():
            readings[name].turns.append(_seconds(work, model.device))
    return readings
