"""The `motif` task, for tiny models: no prompt, and four symbols repeated eight times."""

import random

from pydantic import Field

from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import MAX_GENERATED_ROWS, GeneratedTask
from rl_dlm.data.tasks.text import Text
from rl_dlm.rewards.cells import Row

_SYMBOLS, _LENGTH, _REPEATS = "01234567", 4, 8


class Motif(Text, GeneratedTask):
    train_rows: int = Field(default=3200, ge=1, le=MAX_GENERATED_ROWS)
    validation_rows: int = Field(default=350, ge=1, le=MAX_GENERATED_ROWS)
    test_rows: int = Field(default=350, ge=1, le=MAX_GENERATED_ROWS)

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row]:
            text = "".join(generator.choices(_SYMBOLS, k=_LENGTH)) * _REPEATS
            return text, {"prompt": "", "completion": text}

        return self._draw_distinct(draw, split, {row["completion"] for row in avoid})


def is_motif(text: str) -> bool:
    return len(text) > _LENGTH and text == text[:_LENGTH] * _REPEATS and set(text) <= set(_SYMBOLS)
