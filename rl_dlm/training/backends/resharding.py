"""Loads a ZeRO checkpoint on another number of processes than saved it. DeepSpeed itself refuses to.

A rank stores a few flat float32 tensors of weights, and optimiser state of the same lengths. Each holds slices of
parameters, and a parameter is its slices in the order of the ranks. Files are mapped, so a rank reads only its part.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import accumulate
from math import ceil, prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError

Shard = dict[str, Any]
"""One rank's `state_dict` of a ZeRO optimiser."""
Shapes = Sequence[Mapping[str, Sequence[int]]]
"""For each flat tensor, its parameters' shapes by name, in their order."""
JOINED_WEIGHTS = "single_partition_of_fp32_groups"


class Slice(NamedTuple):
    name: str
    flat: int
    """Which of the rank's flat tensors holds it."""
    start: int
    length: int


def _read(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)  # the caller allows DeepSpeed's classes


def _padded_length(shard: Shard, flat: int) -> int:
    """Returns a flat tensor's length in the optimiser's state, under ZeRO-1 or ZeRO-2."""
    # Weights are stored unpadded, except under `grad_accum_dtype: fp32`, whose shards name no stage.
    return len(shard[JOINED_WEIGHTS][flat]) + (shard["group_paddings"][flat] if "zero_stage" in shard else 0)


def _joined_slices(groups: Shapes, shard: Shard, rank: int) -> list[Slice]:
    """ZeRO-1 and ZeRO-2 join the parameters, and cut the whole into equal parts.

    The shard's own `param_slice_mappings` would be wrong under `round_robin_gradients`.
    """
    slices, gaps = [], shard.get("param_alignment_paddings")
    for flat, shapes in enumerate(groups):
        size = _padded_length(shard, flat)
        start = -rank * size
        for index, (name, shape) in enumerate(shapes.items()):
            first, end = max(0, start), min(size, start + prod(shape))
            slices += [Slice(name, flat, first, end - first)] * (first < end)
            start += prod(shape) + (gaps[flat][index] if gaps else 0)
    return slices


def _equal_slices(groups: Shapes, processes: int) -> list[Slice]:
    """ZeRO-3 pads each parameter, and cuts it into equal parts."""
    slices = []
    for flat, shapes in enumerate(groups):
        lengths = [ceil(prod(shape) / processes) for shape in shapes.values()]
        starts = accumulate(lengths, initial=0)
        slices += [Slice(name, flat, *span) for name, *span in zip(shapes, starts, lengths, strict=False)]
    return slices


class _Copier:
    """Fills this rank's flat tensors from those of all the ranks that saved."""

    def __init__(self, stored: Sequence[list[Slice]], live: Sequence[list[Slice]]) -> None:
        self.own = live[ranks.rank()]
        self.sources: dict[str, list[tuple[int, Slice]]] = defaultdict(list)
        for rank, slices in enumerate(stored):
            for each in slices:
                self.sources[each.name].append((rank, each))
        if self.sources.keys() != {each.name for slices in live for each in slices}:
            raise RuntimeError("it holds other parameters than this run trains")
        self.skipped: dict[str, int] = defaultdict(int)  # each parameter's elements on the ranks below this one
        for slices in live[: ranks.rank()]:
            for each in slices:
                self.skipped[each.name] += each.length

    def fill(self, flat: int, length: int, stored: Sequence[Sequence[Tensor]]) -> Tensor:
        """Returns this rank's flat tensor number `flat`. `stored` is indexed by rank, and then by that number."""
        filled = stored[0][0].new_zeros(length)
        for target in (each for each in self.own if each.flat == flat):
            shift = -self.skipped[target.name]  # where the next source begins, counted from the target's start
            for rank, source in self.sources[target.name]:
                first, end = max(0, shift), min(target.length, shift + source.length)
                if first < end:
                    values = stored[rank][source.flat].detach()[source.start + first - shift :]
                    filled[target.start + first : target.start + end] = values[: end - first]
                shift += source.length
        return filled


def _optimizer_state(
    stored: Sequence[Mapping[str, Any]], groups: Sequence[list[int]], lengths: Sequence[int], copier: _Copier
) -> dict[str, Any]:
    """Builds this rank's `state_dict` of the torch optimiser, whose parameters are the flat tensors."""
    flats = [[state for _, state in sorted(each["state"].items())] for each in stored]
    example = flats[0][0] if flats[0] else {}
    per_weight = [key for key, value in example.items() if isinstance(value, Tensor) and key != "step" and value.ndim]
    if any(not example[key].is_floating_point() for key in per_weight):
        raise UserError("its optimiser's state is quantised")
    counters = {key: value for key, value in example.items() if key not in per_weight}
    state = {
        flat: deepcopy(counters)
        | {key: copier.fill(flat, length, [[each[key] for each in own] for own in flats]) for key in per_weight}
        for flat, length in enumerate(lengths)
    }
    settings = zip(stored[0]["param_groups"], groups, strict=True)
    return {"state": state, "param_groups": [group | {"params": members} for group, members in settings]}


def load_resharded(engine: Any, checkpoint: Path, processes: int) -> None:
    """Restores the engine's float32 weights, optimiser and schedule from what `processes` ranks saved.

    Call it on every rank. Raises UserError, with the reason alone, for settings whose state has another form.
    """
    settings = engine.config["zero_optimization"]
    if settings.get("elastic_checkpoint") or settings.get("offload_optimizer", {}).get("device") == "nvme":
        raise UserError("its optimiser's state is elastic, or on NVMe")
    folder = checkpoint / (checkpoint / "latest").read_text().strip()
    if not (model_files := sorted(folder.glob("*model_states.pt"))):
        raise FileNotFoundError(f"{folder} has no model_states.pt")
    common = _read(model_files[0])
    prefix = "bf16_" if any(folder.glob("bf16_*")) else ""
    paths = (folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(processes))
    stored: list[Shard] = [_read(path)["optimizer_state_dict"] for path in paths]
    live: Shard = engine.optimizer.state_dict()
    shapes = engine._get_zero_param_shapes()  # what it would store as `param_shapes`, which has no public name

    if settings["stage"] == 3:
        weights, optimizer = "fp32_flat_groups", "optimizer_state_dict"
        stored_slices = [_equal_slices(common["param_shapes"], processes)] * processes
        copier = _Copier(stored_slices, [_equal_slices(shapes, ranks.world_size())] * ranks.world_size())
        padded = [len(flat) for flat in live[weights]]
    else:
        weights, optimizer = JOINED_WEIGHTS, "base_optimizer_state"
        stored_slices = [_joined_slices(common["param_shapes"], shard, rank) for rank, shard in enumerate(stored)]
        copier = _Copier(stored_slices, ranks.gather(_joined_slices(shapes, live, ranks.rank())))
        padded = [_padded_length(live, flat) for flat in range(len(shapes))]

    lengths = [len(flat) for flat in live[weights]]
    groups = [group["params"] for group in live[optimizer]["param_groups"]]
    own = live | {
        "loss_scaler": stored[0].get("loss_scaler"),
        weights: [copier.fill(flat, length, [s[weights] for s in stored]) for flat, length in enumerate(lengths)],
        optimizer: _optimizer_state([shard[optimizer] for shard in stored], groups, padded, copier),
    }
    engine.optimizer.load_state_dict([own] * ranks.world_size(), load_from_fp32_weights=True)
    engine.global_steps, engine.skipped_steps = common["global_steps"], common["skipped_steps"]
    if engine.lr_scheduler is not None:
        engine.lr_scheduler.load_state_dict(common["lr_scheduler"])
