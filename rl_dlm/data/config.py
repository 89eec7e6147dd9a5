"""The recipe's `data` section."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rl_dlm.data.rows import column_name
from rl_dlm.data.tasks.base import Task
from rl_dlm.data.tasks.table import GENERATED_TASKS, TASKS, WITHOUT_ROWS
from rl_dlm.section import Section, validated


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


class DataConfig(PromptConfig, SourceConfig):
    """The `data` section: one source, or a `mix` of them."""

    mix: list[SourceConfig] = Field(default=[])
    """Several sources in one run. Each takes the keys above, and counts by its number of rows."""

    @property
    def sources(self) -> list[SourceConfig]:
        return self.mix or [self]

    @property
    def templates(self) -> list[str]:
        return [text for source in self.sources if (text := source.template or source.build_task().template())]

    def _check_keys(self) -> None:
        if not self.mix:
            super()._check_keys()
        for key, field in SourceConfig.model_fields.items():
            if self.mix and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` does nothing beside `mix`: set it in the sources that need it")
        if self.chat is False and any(source.system for source in self.sources):
            raise ValueError("`system` makes every prompt a chat, so it cannot go with chat: false")
