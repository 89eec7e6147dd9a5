"""A batch that was started ahead of its updates, and its file in a checkpoint. Each rank writes its own."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_dlm.background import already
from rl_dlm.episodes import Episode, Example
from rl_dlm.estimators.plan import Plan
from rl_dlm.logs import json_line
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.training import ranks
from rl_dlm.training.batch_file import Stored, as_arrays, as_tensors
from rl_dlm.training.worker import Grades


@dataclass
class Ahead:
    """This rank's shard."""

    number: int
    version: int
    """The updates that the weights which drew it had had."""
    group_size: int
    rollouts: Future[list[Rollout]]
    grades: Future[Grades] | None = None
    plans: list[list[Plan]] = field(default_factory=list)
    """By group and sample. A checkpoint leaves them out, since they follow from the rollouts."""
    old: list[list[Tensor]] = field(default_factory=list)
    """By group and sample, the [scored] log-probabilities under those weights."""
    gaps: dict[str, float] = field(default_factory=dict)

    def groups(self) -> list[list[Rollout]]:
        rollouts, size = self.rollouts.result(), self.group_size
        return [rollouts[first : first + size] for first in range(0, len(rollouts), size)]


@dataclass(frozen=True)
class _RestoredRollout(Rollout):
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def method_state(self) -> dict[str, Any]:
        return self.state


def _file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"ahead-{rank}.pt"


def _stored_grades(episode: Episode) -> list[Any]:
    # What rewards have logged can be any object. It only ever reaches samples.jsonl.
    return [episode.reward, episode.rewards, episode.correct, episode.note, json.loads(json_line(episode.extras))]


def _stored(batch: Ahead) -> Stored:
    """Grading that has failed or not ended is left out, and a resume does it again."""
    is_graded = batch.grades is not None and batch.grades.done() and batch.grades.exception() is None
    episodes, logs = batch.grades.result() if batch.grades and is_graded else (None, {})
    if episodes and all(episode.reward is None for group in episodes for episode in group):  # every failure was skipped
        episodes, logs = None, {}
    groups = [
        {
            "rollouts": [{each.name: getattr(rollout, each.name) for each in fields(Rollout)} for rollout in group],
            "method_states": [as_tensors(rollout.method_state) for rollout in group],
            "old": [scores.cpu().clone() for scores in batch.old[index]],
            "grades": episodes and list(map(_stored_grades, episodes[index])),
        }
        for index, group in enumerate(batch.groups())
    ]
    return {
        "about": [batch.number, batch.version, batch.group_size],
        "gaps": batch.gaps,
        "logs": logs,
        "groups": groups,
    }


def _restored(shards: Sequence[Stored], device: torch.device, examples: Sequence[Example]) -> Ahead:
    groups = ranks.shard(ranks.interleave([shard["groups"] for shard in shards]))
    rollouts = [
        [
            _RestoredRollout(**own, state=as_arrays(state))
            for own, state in zip(g["rollouts"], g["method_states"], strict=True)
        ]
        for g in groups
    ]
    number, version, size = shards[0]["about"]
    batch = Ahead(
        number, version, size, already([each for group in rollouts for each in group]), gaps=shards[0]["gaps"]
    )
    batch.old = [[scores.to(device) for scores in group["old"]] for group in groups]
    if all(group["grades"] for group in groups):
        episodes = [
            [Episode(example.row, rollout, *grades) for rollout, grades in zip(own, group["grades"], strict=True)]
            for example, own, group in zip(examples, rollouts, groups, strict=True)
        ]
        batch.grades = already((episodes, shards[ranks.rank()]["logs"] if ranks.rank() < len(shards) else {}))
    return batch


def save_ahead(checkpoint: Path, batches: Sequence[Ahead]) -> None:
    torch.save({"files": ranks.world_size(), "batches": list(map(_stored, batches))}, _file(checkpoint, ranks.rank()))


def load_ahead(checkpoint: Path, device: torch.device, examples_of: Callable[[int], Sequence[Example]]) -> list[Ahead]:
    """Returns this rank's shards, however many ranks saved them. `examples_of` gives its rows in a batch, by number."""
    first = torch.load(_file(checkpoint, 0), weights_only=True)
    files = [first, *(torch.load(_file(checkpoint, rank), weights_only=True) for rank in range(1, first["files"]))]
    by_batch = zip(*(file["batches"] for file in files), strict=True)
    return [_restored(shards, device, examples_of(shards[0]["about"][0])) for shards in by_batch]
