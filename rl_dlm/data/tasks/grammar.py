"""The `grammar` task, for tiny models: a topic, and a story about it in which words repeat and numbers agree."""

import itertools
import random
from functools import cache

from pydantic import Field

from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import MAX_GENERATED_ROWS, GeneratedTask
from rl_dlm.rewards.cells import Row

ANIMALS = {
    "farm": ("cow", "pig", "goat", "hen"),
    "forest": ("bear", "owl", "hare", "lynx"),
    "sea": ("whale", "seal", "crab", "eel"),
    "home": ("cat", "dog", "rabbit", "parrot"),
}
COLOURS = ("red", "blue", "green", "white", "black", "grey")
VERBS = ("see", "want", "find", "like")
THINGS = ("ball", "stone", "stick", "box", "rope", "leaf")


class Grammar(GeneratedTask):
    train_rows: int = Field(default=10_000, ge=1, le=MAX_GENERATED_ROWS)

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        rows = [{"prompt": topic, "completion": story} for topic in ANIMALS for story in stories(topic)]

        def draw(generator: random.Random) -> tuple[str, Row]:
            row = generator.choice(rows)
            return row["completion"], row

        return self._draw_distinct(draw, split, {str(row.get("completion")) for row in avoid})


def _story(animal: str, many: bool, colour: str, verb: str, thing: str, described: bool, repeated: bool) -> str:
    """Writes a story. Every content word comes at least twice, and singular or plural must agree throughout."""
    count, animals, be, they, does = (
        ("two", f"{animal}s", "are", "they", verb) if many else ("a", animal, "is", "it", f"{verb}s")
    )
    return (
        f" {count} {colour} {animals} {does} the {thing}."
        + f" the {animals} {be} {colour}." * described
        + f" yes the {colour} {animals} {does} the {thing}."
        + f" so {they} {does} the {thing} again." * repeated
    )


@cache
def stories(topic: str) -> dict[str, None]:
    """Lists every valid story on a topic, as an ordered set."""
    flags = (False, True)
    fields = itertools.product(ANIMALS.get(topic, ()), flags, COLOURS, VERBS, THINGS, flags, flags)
    return dict.fromkeys(itertools.starmap(_story, fields))
