"""The recipe's `data` section."""

import re
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from rl_dlm.data.rows import column_name
from rl_dlm.data.task_names import MAX_NAME, task_name
from rl_dlm.data.tasks.base import Task
from rl_dlm.data.tasks.table import GENERATED_TASKS, TASKS, WITHOUT_ROWS
from rl_dlm.section import Section, by_name, validated


def is_hub_id(name: str, folder: Path) -> bool:
    """Returns whether `name` reads `owner/name`, has no file suffix, and does not exist inside `folder`."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not re.search(r"\.[A-Za-z]+$", name)
    return bool(shaped) and not (folder / name).exists()


class HubSource(Section):
    """One split of a data set that `datasets` loads."""

    name: str = Field(min_length=1)
    """A hub id, or a local folder laid out like one."""
    config: str | None = None
    """The data set's configuration, where it has several."""
    split: str | None = None
    """By default `train` for training and `test` for evaluation. Slices such as `train[:1000]` work."""


class SourceConfig(Section):
    """One source of data: where its rows come from, and how they become prompts."""

    name: str | None = Field(default=None, pattern=r"^[^/\s]([^/]*[^/\s])?$", max_length=MAX_NAME)
    """In a mix, the name of this source's task in figures and weights."""
    task: Literal[tuple(TASKS)] | None = None  # type: ignore[valid-type]
    """A built-in task: its data, columns and prompt."""
    train: str | HubSource | None = None
    """A file, a data set folder or a hub id. It replaces the task's training rows."""
    eval: str | HubSource | None = None
    """The same for the test rows."""
    columns: dict[str, str] = Field(default={})
    """Our name for a column, then its name in the data: `{prompt: question}`. A dotted path reaches into a cell."""
    template: str | None = Field(default=None, min_length=1)
    """The prompt, with `{column}` filled from each row. Other braces stay. It replaces the task's instruction."""
    system: str | None = Field(default=None, min_length=1)
    """A system message. It makes every prompt a chat."""
    prefill: bool | None = None
    """Whether a chat's closing assistant message is the start of the reply, and not the `completion`."""
    decimal_comma: bool | None = None
    """Whether a table writes 1.250,5 for 1250.5. A table that may do so is refused until this is set."""
    options: dict[str, Any] = Field(default={})
    """Settings of a generated task."""
    holdout: int | None = Field(default=None, ge=1)
    """Rows to take out of the training rows, as the validation split."""
    eval_split: Literal["test", "validation"] | None = None
    """The split to evaluate on. By default `test`, or `validation` where `holdout` gives the only one."""
    max_train_rows: int | None = Field(default=None, ge=1)
    """Train on a random subset of this size."""
    max_eval_rows: int | None = Field(default=None, ge=0)
    """Evaluate on a random subset of this size. With 0 the split is not loaded."""
    seed: int = Field(default=0, ge=0)
    """Picks the rows of `holdout`, `max_train_rows` and `max_eval_rows`."""

    def build_task(self) -> Task:
        """Returns the task with its options. Without a `task`, rows pass through as they are."""
        return TASKS[self.task](**self.options) if self.task else Task()

    @property
    def label(self) -> str:
        """The name of its built-in task, or else of its file."""
        named = self.train or self.eval
        return self.task or Path(named.name if isinstance(named, HubSource) else str(named)).name

    @property
    def needs_hub(self) -> bool:
        """Whether a split has to be downloaded. Local paths are absolute once a recipe is loaded."""
        reads_test = self.task in GENERATED_TASKS or (self.max_eval_rows != 0 and self.evaluates_on == "test")
        splits = (self.train, self.eval) if reads_test else (self.train,)
        names = [source.name if isinstance(source, HubSource) else source for source in splits]
        from_task = bool(self.build_task().hub)
        return any(from_task if name is None else not Path(name).is_absolute() for name in names)

    @property
    def evaluates_on(self) -> Literal["test", "validation"]:
        has_test = self.eval or self.task not in WITHOUT_ROWS
        return self.eval_split or ("validation" if self.holdout and not has_test else "test")

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _read_source(cls, value: Any) -> str | HubSource | None:
        # Not left to the union, which would report a mistake once for each of its members.
        if isinstance(value, dict | HubSource):
            return HubSource.model_validate(value)
        if value is None or (isinstance(value, str | Path) and str(value).strip()):
            return None if value is None else str(value)
        raise ValueError(
            "give one file, folder or hub id, or {name: ..., config: ..., split: ...}; `mix` takes several"
        )

    @field_validator("columns")
    @classmethod
    def _fold_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        return {column_name(ours): column_name(theirs) for ours, theirs in columns.items()}

    @field_validator("options")
    @classmethod
    def _as_in_yaml(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_keys()
        return self

    def _check_keys(self) -> None:
        if self.task in WITHOUT_ROWS and not (self.train or self.eval):
            raise ValueError("name a `task`, or data as `train` or `eval`")
        if self.task in ("text", "motif") and (self.template or self.system):
            raise ValueError(f"{self.task} has no prompt, so `template` and `system` have nothing to act on")
        self._check_options()
        generated = self.task in GENERATED_TASKS
        if self.columns and generated and not (self.train or self.eval):
            raise ValueError("`columns` needs a `train` or `eval` source to rename")
        if not (self.task or self.train) and (self.holdout or self.max_train_rows):
            raise ValueError("`holdout` and `max_train_rows` need `train`")
        if self.holdout and generated and not self.train:
            raise ValueError(f"{self.task} generates its validation rows: drop `holdout`, set eval_split: validation")
        if self.eval_split == "validation" and not (self.holdout or (generated and not self.train)):
            raise ValueError("eval_split: validation needs `holdout`, the number of training rows to set aside")
        has_eval = self.task or self.eval or self.evaluates_on == "validation"
        if not has_eval and (self.eval_split or self.max_eval_rows):
            raise ValueError("`eval_split` and `max_eval_rows` need rows to evaluate on: set `eval` or `holdout`")
        if self.seed and not (self.holdout or self.max_train_rows or self.max_eval_rows):
            raise ValueError(
                "`seed` only picks the rows of `holdout`, `max_train_rows` and `max_eval_rows`, and none is set"
                + ("; generated rows take options.seed" if generated else "")
            )

    def _check_options(self) -> None:
        if self.task not in GENERATED_TASKS:
            if self.options:
                raise ValueError(f"only the generated tasks take `options`: {', '.join(GENERATED_TASKS)}")
            return
        known = type(validated(TASKS[self.task], self.options, f"options of {self.task}: ")).model_fields
        replaced = {"train_rows", "validation_rows"} if self.train else set()
        if self.eval:
            replaced |= set(known) - {"bare", "name"} if self.train else {"test_rows"}
        if unused := sorted(replaced & set(self.options)):
            raise ValueError(f"options.{unused[0]} shapes generated rows, which `train` or `eval` replaces: remove it")


class PromptConfig(Section):
    """The settings for encoding prompts."""

    chat: bool | None = None
    """Whether a plain prompt is wrapped as a user message. By default, if the tokenizer has a chat template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`. A row's column of this name goes over them."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """The longest prompt, in tokens, with its chat template."""
    overlong: Literal["drop", "refuse"] = "drop"
    """What happens to a row with a longer prompt, or with a target over `sampling.max_new_tokens`. None is cut."""

    @property
    def templates(self) -> list[str]:
        """The texts that the prompts were filled into."""
        return []


class CurriculumConfig(Section):
    """Draws prompts by their recent pass rate."""

    name: Literal["pass_rate"] = "pass_rate"
    floor: float = Field(default=0.1, ge=0.01, le=1)
    """The least chance that a row is taken when its turn comes."""


class DrawingConfig(Section):
    """The settings that divide rows into tasks, and say how often each is drawn."""

    task_column: str | None = Field(default=None, min_length=1)
    """The column that names each row's task. In a mix, the default is the row's source."""
    task_weights: dict[str, dict[NonNegativeInt, NonNegativeFloat]] | None = Field(default=None, min_length=1)
    """By task, its weight at some steps. Between them the weight is linear, and beyond them constant."""
    curriculum: CurriculumConfig | None = None

    _from_name = field_validator("curriculum", mode="before")(by_name)

    @field_validator("task_weights", mode="before")
    @classmethod
    def _by_step(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if not all(str(step).isdecimal() for each in value.values() if isinstance(each, dict) for step in each):
            raise ValueError(
                "a weight is a number, or numbers by step. If a task's name has a dot, override all weights at once: "
                "'data.task_weights={a.csv: 2, b.csv: 1}'"
            )
        return {task_name(task): each if isinstance(each, dict) else {0: each} for task, each in value.items()}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not all(schedules := (self.task_weights or {}).values()):
            raise ValueError("task_weights: give each task a weight, or weights by step such as {0: 1, 500: 0}")
        for step in sorted(set().union(*schedules)):
            if not any(self.weights_at(step).values()):
                raise ValueError(f"task_weights: at step {step} every weight is 0. Raise one")
        return self

    def weights_at(self, step: int) -> dict[str, float]:
        """Returns the tasks' weights, in the order of their names."""
        return {
            task: float(np.interp(step, sorted(schedule), [schedule[at] for at in sorted(schedule)]))
            for task, schedule in sorted((self.task_weights or {}).items())
        }


class DataConfig(DrawingConfig, PromptConfig, SourceConfig):
    """The `data` section: one source, or a `mix` of them."""

    mix: list[SourceConfig] = Field(default=[])
    """Several sources in one run. Without `task_weights`, each counts by its number of rows."""

    @property
    def sources(self) -> list[SourceConfig]:
        return self.mix or [self]

    @property
    def source_names(self) -> list[str]:
        """The name of each source's task. Sources that would share a name unasked are numbered from 1."""
        names = [source.name or source.label for source in self.mix]
        return [
            name if source.name or names.count(name) == 1 else f"{name}-{number}"
            for number, (source, name) in enumerate(zip(self.mix, names, strict=True), 1)
        ]

    @property
    def templates(self) -> list[str]:
        return [text for source in self.sources if (text := source.template or source.build_task().template())]

    def _check_keys(self) -> None:
        if not self.mix:
            super()._check_keys()
        if self.name or (self.task_column and any(source.name for source in self.mix)):
            raise ValueError("`name` is for a source of `mix`, and only where there is no `task_column`: remove it")
        for key, field in SourceConfig.model_fields.items():
            if self.mix and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` does nothing beside `mix`: set it in the sources that need it")
        if self.chat is False and any(source.system for source in self.sources):
            raise ValueError("`system` makes every prompt a chat, so it cannot go with chat: false")
