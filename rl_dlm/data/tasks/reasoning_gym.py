"""The `reasoning_gym` task: the problems of one of reasoning-gym's generators."""

import json
import random
from contextlib import closing
from typing import Any

from pydantic import Field, field_validator

from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import MAX_GENERATED_ROWS, GeneratedTask
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.reasoning_gym.problems import problems, refuse_unsafe


class ReasoningGym(GeneratedTask):
    name: str
    """reasoning-gym's name for the task, such as `leg_counting`."""
    config: dict[str, Any] = {}
    """That task's own settings."""
    # Some of its generators are slow, and a held-out row takes ten draws.
    train_rows: int = Field(default=2_000, ge=1, le=MAX_GENERATED_ROWS)
    validation_rows: int = Field(default=200, ge=1, le=MAX_GENERATED_ROWS)
    test_rows: int = Field(default=200, ge=1, le=MAX_GENERATED_ROWS)

    @field_validator("name")
    @classmethod
    def _is_safe(cls, name: str) -> str:
        refuse_unsafe(name)
        return name

    def template(self) -> str:
        return "{prompt}\n\nEnd with your final answer alone, between <answer> and </answer>."

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(_: random.Random) -> tuple[str, Row] | None:
            if (drawn := next(stream)) is None:
                return None
            problem, question, answer = drawn
            reference = {} if answer is None else {"answer": answer, "completion": f"<answer>{answer}</answer>"}
            return question.strip(), {"prompt": question.strip(), "reasoning_gym": json.dumps(problem), **reference}

        # Neighbouring seeds of reasoning-gym give the same items, shifted, so ours picks a place far from the others.
        with closing(problems(self.name, self.config, self._generator(split).randrange(2**30))) as stream:
            return self._draw_distinct(draw, split, {str(row.get("prompt")) for row in avoid})
