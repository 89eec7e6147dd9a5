"""The `orders` task: turn an order in words into JSON, whose keys are known beforehand and whose values are not."""

import json
import random

from rl_dlm.data.cells import required_prompt, required_text
from rl_dlm.data.splits import Split
from rl_dlm.data.tasks.base import GeneratedTask
from rl_dlm.rewards.cells import Row

# Values take from one to four tokens, so the place of a key depends on the values before it.
VALUES = {
    "item": "pens, chairs, lamps, mugs, tents, drills, notebooks, umbrellas, kettles, ladders, backpacks, blankets, "
    "helmets, scarves, candles, buckets, paper clips, desk fans, bar stools, garden hoses, yoga mats, door handles",
    "colour": "red, blue, green, black, white, grey, yellow, purple, beige, turquoise, dark green, light blue",
    "city": "Paris, London, Rome, Berlin, Tokyo, Cairo, Lima, Oslo, Lisbon, Nairobi, Jakarta, Helsinki, Marseille, "
    "Ljubljana, Reykjavik, Kathmandu, New York, Cape Town, Hong Kong, San Diego, Buenos Aires, Kuala Lumpur",
    "day": "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday",
}
SENTENCES = (
    "Send {count} {colour} {item} to {city} by {day}.",
    "{city} needs {count} {item} in {colour} on {day}.",
    "By {day}, ship {count} {colour} {item} to {city}.",
    "For {city}: {colour} {item}, {count}, due {day}.",
)


class Orders(GeneratedTask):
    def read(self, row: Row) -> Row:
        answer = required_text(row, "answer")
        return row | {"prompt": required_prompt(row, "prompt"), "completion": answer, "answer": answer}

    def template(self) -> str:
        return "{prompt}\n"

    def generate(self, split: Split, avoid: list[Row]) -> list[Row]:
        def draw(generator: random.Random) -> tuple[str, Row]:
            item, colour, city, day = (generator.choice(values.split(", ")) for values in VALUES.values())
            count = generator.randrange(2, 10 ** generator.randint(1, 3))
            order = {"item": item, "colour": colour, "count": count, "city": city, "day": day}
            answer = json.dumps(order)
            return answer, self.read({"prompt": generator.choice(SENTENCES).format(**order), "answer": answer})

        # Split by the answer, so that no held-out order is in training in other words.
        return self._draw_distinct(draw, split, {row["answer"] for row in avoid})
