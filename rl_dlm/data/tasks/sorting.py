"""The `sorting` task: write some digits in ascending order. A small pretrained model can learn it on a CPU."""

import random
import re

from pydantic import Field

from rl_dlm.data.cells import required_text
from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row


class Sorting(GeneratedTask):
    length: int = Field(default=5, ge=2, le=1024)
    """Digits in a problem."""
    shuffled: bool = False
    """Give `completion` the digits in a random order, so that `sft` teaches the answer's format and not its order."""

    def read(self, row: Row) -> Row:
        text = required_text(row, "prompt")
        if not re.fullmatch("[0-9]( +[0-9])+", text):
            raise UserError(f"a sorting prompt is digits with spaces between them, not {text!r:.60}.")
        digits = text.split()
        answer = " ".join(sorted(digits))
        completion = " ".join(random.Random(text).sample(digits, len(digits))) if self.shuffled else answer
        return row | {"prompt": " ".join(digits), "completion": completion, "answer": answer}

    def template(self) -> str:
        return "Digits: {prompt}\nThe same digits, from smallest to largest:\n"

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row] | None:
            row = self.read({"prompt": " ".join(generator.choices("0123456789", k=self.length))})
            return None if row["answer"] in avoided else (row["prompt"], row)

        avoided = {row["answer"] for row in avoid}
        # Split by the answer, so that no order of a held-out problem's digits is in training.
        return self._draw_distinct(draw, split, (), problem=lambda key: " ".join(sorted(key.split())))
