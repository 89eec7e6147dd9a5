"""Rows to prompts, and rollouts to graded episodes: the one path that training and evaluation share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_dlm.data.config import PromptConfig
from rl_dlm.data.lengths import fitting
from rl_dlm.errors import UserError
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.prompts import encode_prompt
from rl_dlm.rollout.rollout import Rollout

Row = Mapping[str, Any]


class Example(NamedTuple):
    row: Row
    prompt_ids: list[int]


@dataclass(frozen=True)
class Episode:
    row: Row
    rollout: Rollout
    reward: float | None
    """None where no reward applied, or one failed."""
    rewards: dict[str, float | None]
    correct: bool | None
    note: str | None
    extras: dict[str, Any]

    def record(self) -> dict[str, Any]:
        """What logs and saved generations say of it, beside the row."""
        note = {"note": self.note} if self.note else {}
        return {
            **self.extras,
            "completion": self.rollout.text,
            "reward": self.reward,
            "rewards": self.rewards,
            "correct": self.correct,
            "truncated": self.rollout.truncated,
            **note,
        }


def as_model_prompt(prompt: Any, tokenizer: Any, chat: bool | None) -> Any:
    if chat is None:
        chat = getattr(tokenizer, "chat_template", None) is not None
    return [{"role": "user", "content": prompt}] if chat and prompt and isinstance(prompt, str) else prompt


def reference_text(row: Row) -> str | None:
    completion = row.get("completion")
    if isinstance(completion, list):  # a chat's reply
        return "".join(message["content"] for message in completion)
    return None if completion is None else str(completion)


def encode_rows(rows: Sequence[Row], tokenizer: Any, config: PromptConfig) -> list[Example]:
    examples = []
    for number, row in enumerate(rows, 1):
        if row.get("prompt") is None:
            raise UserError(f"Row {number} has no `prompt`. Its columns are: {', '.join(row)}.")
        examples.append(Example(row, encode_prompt(tokenizer, as_model_prompt(row["prompt"], tokenizer, config.chat))))
    lengths = [len(example.prompt_ids) for example in examples]
    return [examples[index] for index in fitting(lengths, config.max_prompt_tokens, config.overlong)]


def grade(
    grader: Grader, examples: Sequence[Example], rollouts: Sequence[Rollout], trainer_state: Any = None
) -> tuple[list[list[Episode]], dict[str, float]]:
    """A group of episodes for each example, and the metrics that the rewards logged."""
    if not examples:
        return [], {}
    size = len(rollouts) // len(examples)
    rows = [example.row for example in examples for _ in range(size)]
    texts, ids = [rollout.text for rollout in rollouts], [rollout.completion_ids for rollout in rollouts]
    grades = grader.grade(rows, texts, ids, trainer_state, [rollout.tokens_per_pass for rollout in rollouts])
    episodes = [
        Episode(
            row,
            rollout,
            grades.total[index],
            {name: values[index] for name, values in grades.by_function.items()},
            grades.correct[index],
            grades.notes[index],
            {name: values[index] for name, values in grades.extras.items() if index < len(values)},
        )
        for index, (row, rollout) in enumerate(zip(rows, rollouts, strict=True))
    ]
    return [episodes[first : first + size] for first in range(0, len(episodes), size)], grades.metrics


def summarise(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    """Means over episodes. A quantity that applies to none of them is absent."""
    episodes = [episode for group in groups for episode in group]
    if not episodes:
        return {}
    columns: dict[str, list[Any]] = {
        "reward": [episode.reward for episode in episodes],
        **{f"reward/{name}": [episode.rewards[name] for episode in episodes] for name in episodes[0].rewards},
        "accuracy": [episode.correct for episode in episodes],
        "completion_length": [len(episode.rollout.completion_ids) for episode in episodes],
        "truncated_share": [episode.rollout.truncated for episode in episodes],
        "tokens_per_pass": [episode.rollout.tokens_per_pass for episode in episodes],
    }
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    means = {name: sum(values) / len(values) for name, values in known.items() if values}
    return means | {"left_out": len(episodes) - len(known["reward"])}
