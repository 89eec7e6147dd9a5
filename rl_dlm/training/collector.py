"""Where batches come from: the base of every collector, and the collector of supervised training."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from rl_dlm.estimators.plan import Response
from rl_dlm.randomness import Key, generator
from rl_dlm.training import ranks
from rl_dlm.training.batch import Batch
from rl_dlm.training.config import TrainingConfig


class Collector:
    """Makes each step's batch. Its methods are called on every rank."""

    def batch_for(self, step: int) -> Batch:
        """Returns this rank's batch for the update that follows `step` earlier ones."""
        raise NotImplementedError

    def before_update(self) -> None:
        """Finishes whatever needs the weights as they are."""

    def close(self) -> None:
        """Drops any work that is under way."""

    def save(self, checkpoint: Path, step: int) -> None:
        """Stores what the updates after `step` need, and cannot make again from the seed and the weights."""

    def load(self, checkpoint: Path, step: int) -> None:
        """Reads back what `save` stored."""


@lru_cache(maxsize=16)
def _epoch_order(seed: int, epoch: int, round_number: int, size: int) -> np.ndarray:
    return generator("data order", (seed, epoch, round_number)).permutation(size)


def draw_rows(config: TrainingConfig, size: int, batch_number: int, round_number: int = 0) -> list[tuple[int, Key]]:
    """Chooses a global batch among `size` rows, and returns each one's index and random key.

    It depends on the seed and the two numbers alone, so a resume has nothing to replay. Each further round of dynamic
    sampling goes through the rows in an order of its own.
    """
    seed, count = config.seed, config.prompts_per_step
    places = (divmod(batch_number * count + slot, size) for slot in range(count))
    rows = (_epoch_order(seed, epoch, round_number, size)[at] for epoch, at in places)
    # The keys of step 0 are evaluation's.
    return [(row, (seed, batch_number + 1, slot)) for slot, row in enumerate(rows, round_number * count)]


class SupervisedCollector(Collector):
    """Deals out reference responses."""

    def __init__(self, responses: Sequence[Response], config: TrainingConfig) -> None:
        self.responses, self.config = responses, config

    def batch_for(self, step: int) -> Batch:
        items = [(self.responses[index], key) for index, key in draw_rows(self.config, len(self.responses), step)]
        return Batch(ranks.shard(items), normalizer=sum(len(response) for response, _ in items))
