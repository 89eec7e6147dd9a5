"""Stores in a checkpoint the batches that later updates need. Each rank writes its own file.

A file holds only lists, numbers and tensors, which load without running any code.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.logs import json_line
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.runs.migrations import earlier_batches
from rl_dlm.training.data_order import DataOrder
from rl_dlm.training.rl.batch import Batch, Counts
from rl_dlm.training.setup import Setup

Stored = dict[str, Any]


@dataclass(frozen=True)
class _RestoredRollout(Rollout):
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def method_state(self) -> dict[str, Any]:
        return self.state


def _as_tensors(state: Mapping[str, Any]) -> Stored:
    return {name: torch.tensor(v) if isinstance(v, np.ndarray | np.generic) else v for name, v in state.items()}


def _as_arrays(state: Stored) -> dict[str, Any]:
    return {name: value.numpy() if isinstance(value, Tensor) else value for name, value in state.items()}


def _stored_turn(turn: Turn) -> Stored:
    stored = {
        "rollout": {each.name: getattr(turn.rollout, each.name) for each in fields(Rollout)},
        "advantages": turn.advantages.tolist(),
        "is_trained": turn.is_trained,
        "task": turn.task,
        "high_entropy": turn.high_entropy,
        # Cloned, since a slice would be saved with all of its micro-batch's scores.
        **{name: scores.cpu().clone() for name, scores in vars(turn).items() if isinstance(scores, Tensor)},
    }
    if turn.plan is None:  # a batch of format 2 that was started ahead is planned when it falls due
        return stored | {"method_state": _as_tensors(turn.rollout.method_state if turn.old is not None else {})}
    views = [
        [
            int(view.start),
            view.ids.tolist(),
            view.scored.tolist(),
            view.weights.tolist(),
            _as_tensors(view.method_state),
        ]
        for view in turn.plan.views
    ]
    return stored | {
        "views": views,
        "cache": turn.plan.response.cache,
        "method_state": _as_tensors(turn.plan.response.method_state),
    }


def _restored_turn(stored: Stored, model: DiffusionLM) -> Turn:
    rollout = _RestoredRollout(**stored["rollout"], state=_as_arrays(stored.get("method_state", {})))
    scores = {name: stored[name].to(model.device) for name in ("old", "reference") if stored.get(name) is not None}
    turn = Turn(
        rollout,
        np.array(stored.get("advantages", [])),
        stored.get("is_trained", False),
        stored.get("high_entropy"),
        task=stored.get("task"),
        **scores,
    )
    if "views" in stored:
        views = [
            View(start, np.array(ids), np.array(scored, dtype=int), np.array(weights), method_state=_as_arrays(state))
            for start, ids, scored, weights, state in stored["views"]
        ]
        turn.plan = Plan(replace(Response.from_rollout(model.spec, rollout), cache=stored["cache"]), views)
    return turn


def stored_episode(episode: Episode) -> Stored:
    names = ("messages", "counts", "reward", "token_rewards", "rewards", "correct", "note", "extras")
    grades = {name: getattr(episode, name) for name in names}
    # What rewards have logged can be any object. It only ever reaches samples.jsonl.
    return json.loads(json_line(grades)) | {"turns": list(map(_stored_turn, episode.turns))}


def restored_episode(stored: Stored, row: Row, key: Key, model: DiffusionLM) -> Episode:
    fields: Stored = stored | {"turns": [_restored_turn(turn, model) for turn in stored["turns"]]}
    return Episode(row, key, **fields)


def _stored_batch(batch: Batch) -> Stored:
    """Stores a batch. A resume grades it again if its grading failed, did not end, or skipped every sample."""
    logs, episodes = batch.reward_logs, list(chain(*batch.groups))
    if episodes and all(episode.reward is None for episode in episodes):
        logs = None
    groups = {group[0].key[2]: list(map(stored_episode, group)) for group in batch.groups}
    return {
        "number": batch.number,
        "rows": batch.rows,
        "counts": list(batch.counts),
        "task_counts": batch.task_counts,
        "gaps": batch.gaps,
        "reward_logs": logs,
        "groups": groups,
    }


def _restored_batch(shards: Sequence[Stored], setup: Setup, order: DataOrder) -> Batch:
    """Takes this rank's groups from the shards of all the ranks that saved."""
    first, config, policy = shards[0], setup.recipe.training, setup.backend.policy
    batch = Batch(first["number"], counts=Counts(*first.get("counts", ())), gaps=first.get("gaps", {}))
    stored = {index: group for shard in shards for index, group in shard["groups"].items() if group}
    # Earlier formats had no curriculum, so their rows follow from the batch's number.
    batch.rows = first.get("rows") or {key[2]: row for key, row in order.draw(batch.number, stored).items()}
    batch.task_counts = first.get("task_counts", {})
    for index in sorted(stored):
        if index % config.prompts_per_step % ranks.world_size() == ranks.rank():
            row, key = setup.train_examples[batch.rows[index]].row, order.key(batch.number, index)
            batch.groups.append([restored_episode(each, row, key, policy) for each in stored[index]])
    if all(shard.get("reward_logs") is not None for shard in shards):
        batch.reward_logs = shards[ranks.rank()]["reward_logs"] if ranks.rank() < len(shards) else {}
    return batch


def save_batches(checkpoint: Path, batches: Sequence[Batch]) -> None:
    if batches:
        stored = {"files": ranks.world_size(), "batches": list(map(_stored_batch, batches))}
        torch.save(stored, checkpoint / f"episodes-{ranks.rank()}.pt")


def load_batches(checkpoint: Path, step: int, setup: Setup, order: DataOrder) -> dict[int, Batch]:
    """Returns this rank's part of each stored batch by its number, however many ranks saved them."""

    def read(name: str) -> Stored | None:
        return torch.load(path, map_location="cpu", weights_only=True) if (path := checkpoint / name).exists() else None

    def of_rank(rank: int) -> Any:
        return read(f"episodes-{rank}.pt") or earlier_batches(read, rank, order.batch_at(step)[0])

    if (first := of_rank(0)) is None:
        return {}
    files = [first, *map(of_rank, range(1, first["files"]))]
    by_batch = zip(*(file["batches"] for file in files), strict=True)
    return {shards[0]["number"]: _restored_batch(shards, setup, order) for shards in by_batch}
