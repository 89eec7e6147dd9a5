"""The `arithmetic` task: word problems of one operation, on numbers that a small model cannot work with unaided."""

import random
from typing import Literal

from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.rewards.cells import Row

# Each operation has two questions that name its first operand first, and two that name it last.
QUESTIONS = {
    "+": (
        "I had {a} stamps and bought {b}. How many have I now?",
        "What is {a} plus {b}?",
        "{b} people join a crowd of {a}. How large is it now?",
        "Add {b} to {a}.",
    ),
    "-": (
        "I had {a} stamps and sold {b}. How many have I now?",
        "What is {a} minus {b}?",
        "{b} people leave a crowd of {a}. How large is it now?",
        "Take {b} from {a}.",
    ),
    "*": (
        "A box holds {a} nails. How many are in {b} boxes?",
        "What is {a} times {b}?",
        "{b} workers earn {a} each. What do they earn together?",
        "Find the product of {b} and {a}.",
    ),
    "/": (
        "{a} nails fill {b} boxes. How many are in each?",
        "What is {a} divided by {b}?",
        "{b} workers share {a} equally. What does each get?",
        "How often does {b} go into {a}?",
    ),
}


def _result(first: int, sign: str, second: int) -> str:
    return str({"+": first + second, "-": first - second, "*": first * second, "/": first // second}[sign])


class Arithmetic(GeneratedTask):
    completion: Literal["answer", "random_call"] = "answer"
    """`random_call` teaches `sft` the form of a call alone: it has a random operation, whose result is the reply."""

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row]:
            # Every operation gets the same numbers, so that only the words tell which one is meant.
            second, quotient = generator.randrange(101, 1000), generator.randrange(11, 100)
            first, sign, shown = second * quotient, generator.choice("+-*/"), generator.choice("+-*/")
            prompt, answer = generator.choice(QUESTIONS[sign]).format(a=first, b=second), _result(first, sign, second)
            result = _result(first, shown, second)
            turns = (("assistant", f"<<{first}{shown}{second}>>"), ("user", result), ("assistant", result))
            call = [{"role": role, "content": content} for role, content in turns]
            completion = answer if self.completion == "answer" else call
            return f"{first} {second}", {"prompt": prompt, "completion": completion, "answer": answer}

        # Split by the numbers, so that no held-out pair is in training with other words.
        return self._draw_distinct(draw, split, ())
