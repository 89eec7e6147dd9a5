"""Loads the rows that a recipe's `data` section describes."""

import logging
import random
import re
from collections.abc import Callable
from typing import Literal

from rl_dlm.data.chats import column_with_more, without_arrow_nulls
from rl_dlm.data.config import DataConfig, HubSource, SourceConfig
from rl_dlm.data.prompts import template_fields, with_prompt
from rl_dlm.data.rows import Located, with_columns
from rl_dlm.data.sources import read_source
from rl_dlm.data.splits import Split, digest
from rl_dlm.data.task_names import MixedRow
from rl_dlm.data.tasks.base import GeneratedTask, Task, UngradableRow
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

logger = logging.getLogger(__name__)


def load_rows(config: DataConfig, split: Literal["train", "eval"]) -> list[Row]:
    """Loads a split's rows: `prompt` (text or a chat), `completion` where there is a reference, and all other columns.

    An absent eval split gives no rows. In a mix, the column `task` tells the sources apart.
    """
    rows = [] if config.mix else _source_rows(config, training=split == "train")
    for source, name in zip(config.mix, config.source_names, strict=True):
        for row in _source_rows(source, training=split == "train"):
            rows.append(mixed := MixedRow({"task": source.label} | row))
            mixed.source = name
    if split == "train" and not rows:
        raise UserError("There is nothing to train on. Set data.train or data.task.")
    return rows


def _source_rows(source: SourceConfig, training: bool) -> list[Row]:
    limit = source.max_train_rows if training else source.max_eval_rows
    if limit == 0:
        return []
    split: Split = "train" if training else source.evaluates_on
    task = source.build_task()
    if source.holdout and split != "test":
        kept, held = _hold_out(_prompted_rows(source, task, "train"), source.holdout, source.seed)
        rows = kept if training else held
    else:
        rows = _prompted_rows(source, task, split)
    if limit is None:
        return rows
    # Cutting one shuffle makes a smaller subset part of every larger one.
    order = list(range(len(rows)))
    random.Random(source.seed).shuffle(order)
    return [rows[index] for index in sorted(order[:limit])]


def _hold_out(rows: list[Row], count: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Sets aside `count` distinct prompts. Copies of them leave the training rows too."""
    prompts = [str(row["prompt"] or row["completion"]) for row in rows]
    first = {prompt: index for index, prompt in reversed(list(enumerate(prompts)))}
    if count >= len(first):
        raise UserError(f"data.holdout={count} leaves nothing of the {len(first):,} distinct prompts. Lower it.")
    # Ranked by position, so that rewording the template keeps the same rows.
    chosen = sorted(sorted(first.values(), key=lambda index: digest(f"{seed} {index}"))[:count])
    held = {prompts[index] for index in chosen}
    return [row for row, prompt in zip(rows, prompts, strict=True) if prompt not in held], [rows[i] for i in chosen]


def _prompted_rows(source: SourceConfig, task: Task, split: Split) -> list[Row]:
    rows = _task_rows(source, task, split)
    if not task.has_prompt:
        return [row for _, row in rows]
    template = source.template or task.template()
    fields = template_fields(template, [row for _, row in rows]) if template and rows else set()
    prompted = _convert_rows(rows, lambda row: with_prompt(row, template, fields, source.system, source.prefill))
    return [row for _, row in prompted]


def _task_rows(source: SourceConfig, task: Task, split: Split) -> list[Located]:
    default = HubSource(**task.hub[split]) if split in task.hub else None
    if origin := (source.eval if split == "test" else source.train) or default:
        rows = read_source(origin, split, source.decimal_comma)
        from_arrow = not re.search(r"\.(nd)?jsonl?(\.\w+)?$", getattr(origin, "name", str(origin)), re.IGNORECASE)
        rows = with_columns(rows, source.columns, "data.columns")
        return _convert_rows(
            rows, lambda row: task.read(_with_one_prompt(without_arrow_nulls(row, from_arrow), source))
        )
    if not isinstance(task, GeneratedTask):
        return []
    # The one time that a split reads the other's source: generated rows must avoid the problems of the user's own.
    avoid = _task_rows(source, task, "train" if split == "test" else "test") if source.train or source.eval else []
    location = f"{source.task}, {split} split"
    return [(location, row) for row in task.generate(split, [row for _, row in avoid])]


def _with_one_prompt(row: Row, source: SourceConfig) -> Row:
    if "prompt" not in source.columns and source.task != "preference" and (name := column_with_more(row)):
        raise UserError(
            f"`{name}` has a message that `prompt` lacks. "
            f"Choose the column to use: set data.columns.prompt={name}, or data.columns.prompt=prompt."
        )
    return row


def _convert_rows(rows: list[Located], convert: Callable[[Row], Row]) -> list[Located]:
    converted, skipped = [], []
    for location, row in rows:
        try:
            converted.append((location, convert(row)))
        except UngradableRow as error:
            skipped.append(f"{location}: {error}")
        except UserError as error:
            raise UserError(f"{location}: {error}") from None
    if skipped and not converted:
        raise UserError(skipped[0])
    if skipped:
        logger.warning(
            "%d of %d rows cannot be graded and are dropped. The first: %s", len(skipped), len(rows), skipped[0]
        )
    return converted
