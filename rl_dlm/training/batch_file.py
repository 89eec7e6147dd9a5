"""Stores the current RL batch in a checkpoint that falls between two updates on it. Each rank writes its own file."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.training import ranks
from rl_dlm.training.batch import Counts, Sample
from rl_dlm.training.run_folder import FORMAT_VERSION

Stored = dict[str, Any]


def _file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / (f"rollouts-{rank}.pt" if rank else "rollouts.pt")


def as_tensors(state: Mapping[str, Any]) -> Stored:
    return {name: torch.tensor(v) if isinstance(v, np.ndarray | np.generic) else v for name, v in state.items()}


def as_arrays(state: Stored) -> dict[str, Any]:
    return {name: value.numpy() if isinstance(value, Tensor) else value for name, value in state.items()}


def _stored(sample: Sample) -> Stored:
    """Turns a sample into lists and tensors, which load without running any code."""
    response = sample.plan.response
    return {
        "tokens": response.tokens.tolist(),
        "layout": [response.prompt_length, response.block_size, response.canvas_end],
        "cache": response.cache,
        "views": [[int(v.start), v.ids.tolist(), v.scored.tolist(), v.weights.tolist()] for v in sample.plan.views],
        "method_state": as_tensors(response.method_state),
        "view_states": [as_tensors(view.method_state) for view in sample.plan.views],
        "advantage": sample.advantage,
        # Cloned, since a slice would be saved with all of its micro-batch's scores.
        "scores": [None if scores is None else scores.cpu().clone() for scores in (sample.old, sample.reference)],
        "by_token": [sample.sampler_log_probs, sample.high_entropy],
    }


def _from_version_1(stored: Stored) -> Stored:
    """Version 1 had two fixed slots for a method's state, and repeated a path's view for each of its states."""
    slots = zip(("prefix", "path"), stored["continuous"], strict=True)
    views = [view for *view, state in stored["views"] if not state]
    return stored | {"views": views, "method_state": {name: value for name, value in slots if value is not None}}


def _restored(stored: Stored, spec: DiffusionSpec, device: torch.device) -> Sample:
    state, view_states = as_arrays(stored["method_state"]), stored.get("view_states") or [{}] * len(stored["views"])
    prompt_length, block_size, canvas_end = stored["layout"]
    tokens, cache = np.array(stored["tokens"]), stored.get("cache", "exact")
    response = Response(spec, tokens, prompt_length, block_size, canvas_end, method_state=state, cache=cache)
    views = [
        View(start, np.array(ids), np.array(at, dtype=int), np.array(weights), method_state=as_arrays(own))
        for (start, ids, at, weights), own in zip(stored["views"], view_states, strict=True)
    ]
    old, reference = (None if scores is None else scores.to(device) for scores in stored["scores"])
    return Sample(Plan(response, views), stored["advantage"], old, reference, *stored.get("by_token", ()))


def save_groups(checkpoint: Path, groups: Sequence[Sequence[Sample]], counts: Counts) -> None:
    stored = [[_stored(sample) for sample in group] for group in groups]
    header = {"format_version": FORMAT_VERSION, "files": ranks.world_size()}
    torch.save(
        header | {"groups": stored, "count": counts.completions, "tokens": counts.tokens},
        _file(checkpoint, ranks.rank()),
    )


def load_groups(checkpoint: Path, spec: DiffusionSpec, device: torch.device) -> tuple[list[list[Sample]], Counts]:
    """Returns this rank's groups, however many ranks saved them, and the batch's counts."""
    first = torch.load(_file(checkpoint, 0), map_location="cpu", weights_only=True)
    others = (_file(checkpoint, rank) for rank in range(1, first.get("files", 1)))
    files = [first, *(torch.load(path, map_location="cpu", weights_only=True) for path in others)]
    # Dynamic sampling leaves ranks with unequal numbers of groups. Padded, each goes back to the rank that had it.
    groups = ranks.shard([group for row in zip_longest(*(f["groups"] for f in files), fillvalue=[]) for group in row])
    if first.get("format_version", 1) == 1:
        groups = [[_from_version_1(sample) for sample in group] for group in groups]
    # An older file has the one count that its loss averages over. As both counts, it gives that same average.
    counts = Counts(first["count"], first.get("tokens", first["count"]))
    return [[_restored(sample, spec, device) for sample in group] for group in groups], counts
