"""The `countdown` task: reach a target with + - * /, using each number once."""

import random
import re
from typing import Any

from pydantic import Field

from rl_dlm.data.cells import required_cell
from rl_dlm.data.rows import is_blank
from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row


class Countdown(GeneratedTask):
    numbers: int = Field(default=3, ge=2, le=6)
    """Numbers in a problem."""
    max_number: int = Field(default=100, ge=2, le=1000)
    """The largest number given."""
    max_target: int = Field(default=100, ge=2, le=1_000_000)
    """The largest target."""

    def read(self, row: Row) -> Row:
        given = required_cell(row, "nums", "numbers", "input")
        items = given if isinstance(given, list) else re.split(r"[,;\s]+", str(given).strip("[]() \t\n"))
        nums = [_integer(item, "nums") for item in items]
        if len(nums) < 2:
            raise UserError(f"'nums' needs two numbers or more, not {given!r:.60}. In a CSV file, quote the list.")
        return _with_problem(row, nums, _integer(required_cell(row, "target", "output"), "target"))

    def template(self) -> str:
        return (
            "{prompt}\n\nWrite an expression that equals the target. Use each number exactly once, "
            "with + - * / and brackets. Reason step by step, and put the expression alone in \\boxed{}."
        )

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row] | None:
            nums = generator.choices(range(1, self.max_number + 1), k=self.numbers)
            target, expression = _random_expression(nums, generator)
            if not 1 <= target <= self.max_target:
                return None
            generator.shuffle(nums)
            return _key(nums, target), _with_problem({"solution": expression[1:-1]}, nums, target)

        return self._draw_distinct(draw, split, {_key(row["nums"], row["target"]) for row in avoid})


def _with_problem(row: Row, nums: list[int], target: int) -> Row:
    row = row | {"prompt": f"Numbers: {nums}\nTarget: {target}", "nums": nums, "target": target}
    if not is_blank(row.get("solution")):
        row.setdefault("completion", f"The answer is \\boxed{{{row['solution']}}}.")
    return row


def _integer(value: Any, column: str) -> int:
    if match := re.fullmatch(r"(-?\d{1,18})(\.00?)?", str(value).strip()):
        return int(match[1])
    raise UserError(f"{column!r} takes whole numbers in plain digits, not {value!r:.60}.")


def _key(nums: list[int], target: int) -> str:
    """Identifies a problem, whatever the order of its numbers."""
    return f"{sorted(nums)} {target}"


def _random_expression(nums: list[int], generator: random.Random) -> tuple[int, str]:
    """Draws a bracketed expression over `nums`, and returns its value and text. No step is negative or fractional."""
    if len(nums) == 1:
        return nums[0], str(nums[0])
    cut = generator.randrange(1, len(nums))
    (b, right), (a, left) = sorted(
        [_random_expression(nums[:cut], generator), _random_expression(nums[cut:], generator)]
    )
    steps = [(a + b, "+"), (a - b, "-"), (a * b, "*")]
    if b and a % b == 0:
        steps.append((a // b, "/"))
    value, operator = generator.choice(steps)
    return value, f"({left} {operator} {right})"
