"""The `running_sum` task, for tiny models: copy each digit, then write the sum so far modulo 5.

Each copied digit can be filled in early, while each sum needs the one before it.
"""

import itertools
import random
import re

from pydantic import Field

from rl_dlm.data.cells import required_text
from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row


class RunningSum(GeneratedTask):
    length: int = Field(default=16, ge=2, le=1024)
    """Digits in a prompt. The completion has twice as many."""
    worked: bool = False
    """For pretrained models: the prompt is `3+1+4`, and the completion its steps with no modulus, `3+1=4,4+4=8`."""

    def read(self, row: Row) -> Row:
        digits = required_text(row, "prompt")
        digits = digits.replace("+", "") if self.worked else digits
        if not re.fullmatch("[0-4]+", digits):
            raise UserError(f"a running_sum prompt is digits from 0 to 4, not {digits!r:.60}.")
        sums = itertools.accumulate(map(int, digits))
        if self.worked:
            steps = zip(itertools.pairwise(sums), digits[1:], strict=True)
            answer = ",".join(f"{before}+{digit}={after}" for (before, after), digit in steps)
            return row | {"prompt": "+".join(digits), "completion": answer, "answer": answer}
        answer = "".join(f"{digit}{total % 5}" for digit, total in zip(digits, sums, strict=True))
        return row | {"prompt": digits, "completion": answer, "answer": answer}

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row]:
            # 0 has double odds. With even odds, one sum alone says nothing of the next, so a model gets no gradient.
            digits = "".join(generator.choices("001234", k=self.length))
            row = self.read({"prompt": digits})
            return row["prompt"], row

        return self._draw_distinct(draw, split, {row["prompt"] for row in avoid})
