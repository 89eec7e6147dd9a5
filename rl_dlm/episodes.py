"""Encodes rows as prompts, and grades rollouts into episodes. Training and evaluation share this one path."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from rl_dlm.data.config import PromptConfig
from rl_dlm.data.lengths import fitting
from rl_dlm.errors import UserError
from rl_dlm.logs import LOSS_METRICS, OWN_COLUMNS, without_clashes
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.prompts import encode_prompts, reply_header
from rl_dlm.rollout.rollout import Rollout

logger = logging.getLogger(__name__)

MAX_LOGGED_CELL = 100_000  # characters
Row = Mapping[str, Any]
EpisodeMetrics = dict[str, float | None]


class Example(NamedTuple):
    row: Row
    prompt_ids: list[int]


@dataclass(frozen=True)
class Episode:
    """A rollout with its row and its grades."""

    row: Row
    rollout: Rollout
    reward: float | None
    """None where no reward applied, or one failed."""
    rewards: dict[str, float | None]
    correct: bool | None
    note: str | None
    extras: dict[str, Any]

    def metrics(self) -> EpisodeMetrics:
        """Returns its numbers, under the names of their means. One that does not apply is None."""
        return {
            "reward": self.reward,
            **{f"reward/{name}": value for name, value in self.rewards.items()},
            "accuracy": self.correct,
            "completion_length": len(self.rollout.completion_ids),
            "truncated_share": self.rollout.truncated,
            "tokens_per_pass": self.rollout.tokens_per_pass,
        }

    def record(self) -> dict[str, Any]:
        """Returns its row and its grades, as saved generations have them. `rl-dlm score` can grade that again."""
        note = {"note": self.note} if self.note else {}
        return {
            "prompt": self.row["prompt"],
            **{name: cell for name, cell in self.row.items() if name not in self.extras and name != "note"},
            **without_clashes(self.extras, OWN_COLUMNS, "extra"),
            "completion": self.rollout.text,
            "reward": self.reward,
            "rewards": self.rewards,
            "correct": self.correct,
            "truncated": self.rollout.truncated,
            **note,
        }

    def sample(self, split: str, tokenizer: Any) -> dict[str, Any]:
        """Returns its line of samples.jsonl. A run writes many, so they leave out a row's largest cells."""
        large = {name for name, cell in self.row.items() if name != "prompt" and len(str(cell)) > MAX_LOGGED_CELL}
        left_out = large - {"completion"} | {"split", "step"}
        record = {name: value for name, value in self.record().items() if name not in left_out}
        return {"split": split, **record, "denoising": _denoising(self.rollout, tokenizer)}


def _denoising(rollout: Rollout, tokenizer: Any) -> dict[str, list[Any]] | None:
    """Splits a completion's text into tokens, with the step that revealed each. None if they do not spell it."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    ids = rollout.completion_ids if rollout.truncated else rollout.completion_ids[:-1]
    stream = DecodeStream(skip_special_tokens=True)
    try:
        tokens = [stream.step(backend, token) or "" for token in ids]  # a split character goes to its last token
    except Exception:  # the library raises a bare one where a token changes the text before it
        return None
    if not rollout.text.startswith(spelt := "".join(tokens)):
        return None
    if tokens:
        tokens[-1] += rollout.text[len(spelt) :]  # an unfinished character
    return {"tokens": tokens, "reveal_steps": rollout.reveal_steps[: len(tokens)]}


def as_model_prompts(prompts: Sequence[Any], tokenizer: Any, chat: bool | None) -> list[Any]:
    """Wraps plain prompts as user messages, if `chat` asks for that. By default, those that are rendered stay."""
    has_template = getattr(tokenizer, "chat_template", None) is not None
    if not (has_template if chat is None else chat):
        return list(prompts)
    wrapped = [isinstance(prompt, str) and bool(prompt) for prompt in prompts]
    header = reply_header(tokenizer) if has_template and any(wrapped) else None
    rendered = [
        plain and header is not None and header in prompt for plain, prompt in zip(wrapped, prompts, strict=True)
    ]
    if any(rendered):
        outcome = "data.chat=true wraps them a second time" if chat else "they are not wrapped again"
        logger.warning(
            "%d prompts already hold the chat template, and %s. data.chat=false takes every prompt as it stands.",
            sum(rendered),
            outcome,
        )
    return [
        [{"role": "user", "content": prompt}] if plain and (chat or not done) else prompt
        for prompt, plain, done in zip(prompts, wrapped, rendered, strict=True)
    ]


def reference_text(row: Row) -> str | None:
    completion = row.get("completion")
    if isinstance(completion, list):  # a chat's reply
        return "".join(message["content"] for message in completion)
    return None if completion is None else str(completion)


def encode_rows(rows: Sequence[Row], tokenizer: Any, config: PromptConfig) -> list[Example]:
    for number, row in enumerate(rows, 1):
        if row.get("prompt") is None:
            raise UserError(f"Row {number} has no `prompt`. Its columns are: {', '.join(row)}.")
    prompts = as_model_prompts([row["prompt"] for row in rows], tokenizer, config.chat)
    examples = list(map(Example, rows, encode_prompts(tokenizer, prompts)))
    lengths = [len(example.prompt_ids) for example in examples]
    return [examples[index] for index in fitting(lengths, config.max_prompt_tokens, config.overlong)]


def grade(
    grader: Grader, examples: Sequence[Example], rollouts: Sequence[Rollout], trainer_state: Any = None
) -> tuple[list[list[Episode]], dict[str, float]]:
    """Grades prompt-major rollouts. Returns a group of episodes for each example, and what the rewards logged."""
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
    return [episodes[first : first + size] for first in range(0, len(episodes), size)], without_clashes(
        grades.metrics, LOSS_METRICS, "extra"
    )


def summarise(episodes: Sequence[EpisodeMetrics]) -> dict[str, float]:
    """Averages the episodes' metrics. One that applies to none of them is absent."""
    known = {name: [value for each in episodes if (value := each[name]) is not None] for name in episodes[0]}
    means = {name: sum(values) / len(values) for name, values in known.items() if values}
    return means | {"left_out": len(episodes) - len(known["reward"])}
