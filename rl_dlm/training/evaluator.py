"""Evaluates the policy on held-out rows, during a run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from rl_dlm.episodes import Example
from rl_dlm.training import ranks
from rl_dlm.training.backend import Backend
from rl_dlm.training.config import TrainerConfig
from rl_dlm.training.worker import Graded, RolloutWorker

PROMPTS_LOGGED = 8
NO_VERDICTS = "eval.stop_at_accuracy needs a reward with verdicts: a task's grader, or your own with verdict: true."
UNNAMED = ""
"""The name of a run's only held-out set."""


@dataclass
class Evaluator:
    """Measures rewards if there is a `worker`, and `losses` on the `references` if there are any."""

    backend: Backend
    config: TrainerConfig
    sets: Mapping[str, Sequence[Example]]
    worker: RolloutWorker | None
    references: Sequence[Any] = ()
    """Responses, or pairs of them."""
    losses: Callable[[Sequence[Any]], Mapping[str, Tensor]] = field(default=lambda _: {})
    normalizer: int = 1
    """What the summed losses are divided by."""

    @property
    def examples(self) -> list[Example]:
        return [example for examples in self.sets.values() for example in examples]

    def __call__(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Returns the metrics, in which each row counts once, and lines for samples.jsonl. Call it on every rank."""
        metrics, records = self._rewards(self.worker) if self.worker else ({}, [])
        return metrics | self._mean_losses(), records

    def _rewards(self, worker: RolloutWorker) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Returns the metrics of all sets together, and those of each named one under its name."""
        config, together, records = self.config, Graded(), []
        sampling, named = config.eval.sampling_over(config.sampling), dict[str, float]()
        for name, rows in self.sets.items():
            indices = ranks.shard(range(len(rows)))
            examples, keys = [rows[index] for index in indices], [(config.seed, 0, index) for index in indices]
            graded = worker.grade(examples, worker.sample(sampling, examples, keys, config.eval.samples, grouped=False))
            logged = (group[0] for index, group in zip(indices, graded.groups, strict=True) if index < PROMPTS_LOGGED)
            split = f"eval_{name}" if name else "eval"
            records += ranks.unshard([episode.sample(split, self.backend.policy.tokenizer) for episode in logged])
            together += graded
            if name != UNNAMED:
                named |= {f"{name}_{key}": value for key, value in (graded.metrics | {"rows": len(rows)}).items()}
        return together.metrics | {"rows": len(together.global_groups)} | named, records

    def _mean_losses(self) -> dict[str, float]:
        items = [(reference, (self.config.seed, 0, index)) for index, reference in enumerate(self.references)]
        size = self.config.sampling.batch_size * ranks.world_size()
        sums: Counter[str] = Counter()
        for first in range(0, len(items), size):
            losses = self.backend.infer(partial(self.losses, ranks.shard(items[first : first + size])))
            sums.update({name: loss.item() for name, loss in losses.items()})
        return {name: total / self.normalizer for name, total in ranks.add_up(sums).items()}
