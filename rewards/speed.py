"""The `speed` reward: tokens per forward pass, paid only on correct answers."""

from collections.abc import Callable

from .base import Batch, Outcome, Reward, Score


class SpeedReward(Reward):
    name = "speed"

    def start(self, batch: Batch) -> Callable[[], list[Outcome]]:
        """It finishes after the task graders, whose verdicts are then in the batch."""
        return lambda: [
            None if correct is None else Score(speed * correct)
            for speed, correct in zip(batch.tokens_per_pass, batch.correct, strict=True)
        ]
