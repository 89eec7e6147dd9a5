"""The `rewards` entries of a recipe, and the options of the built-in rewards."""

import os
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import (
    Field,
    SkipValidation,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rl_dlm.errors import suggest
from rl_dlm.section import Section, validated


class NoOptions(Section):
    """The options of a reward that takes none."""


class SudokuOptions(Section):
    partial: bool = False
    """Reward the fraction of blank cells that are right. A changed clue still earns zero."""


class MatchOptions(Section):
    partial: bool = False
    """Reward the fraction of positions that hold the right character."""


class FormatOptions(Section):
    style: Literal["any", "boxed", "answer_tag", "hashes"] = "any"
    """How the answer must be marked. `any` is a box or an `<answer>` tag, and `hashes` is GSM8K's `####`."""
    pattern: str | None = None
    """A regular expression that the whole completion must match, in place of `style`."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.pattern is not None and self.style != "any":
            raise ValueError("give `style` or `pattern`, not both")
        return self


class CodeOptions(Section):
    sandbox: Literal["auto", "landlock", "bubblewrap", "limits_only"] = "auto"
    """`auto` is Landlock, or else bubblewrap. `limits_only` lets programs reach your files and the network."""
    memory_mb: int = Field(1024, ge=64)
    """Address space of each process of a program."""
    processes: int = Field(16, ge=1)
    """Processes and threads that a program may have at once."""
    output_mb: int = Field(16, ge=1)
    """The limit on what a program may print, return from one call, or write to a file."""
    workers: int | None = Field(None, ge=1)
    """Programs that run at once. By default, one per core."""


class RewardModelOptions(Section):
    model: Any
    """A sequence classifier's folder or hub id, or in Python the model."""
    revision: str | None = None
    tokenizer: Any = None
    """Its tokenizer, or the folder or hub id of that, if it is not with the model."""
    label: int | str | None = None
    """The name or index of the logit to pay, if there are several."""
    include_prompt: bool = True
    chat: bool | None = None
    """Whether a plain prompt is wrapped as a user message, for the model's chat template."""
    add_special_tokens: bool | None = None
    """Whether the tokenizer adds its own tokens, such as BERT's [CLS]. By default an encoder's does."""
    truncate: bool = False
    """Keep the end of a text that is too long for the model, which otherwise is a failure."""
    batch_size: int = Field(16, ge=1)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is the policy's. A model that is already loaded keeps its own."""
    device: str | None = None
    """By default the policy's, in each process."""

    @field_validator("model", "tokenizer")
    @classmethod
    def _name_or_loaded(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_loaded = callable(value) and (info.field_name == "tokenizer" or hasattr(value, "config"))
        if not (is_loaded or (value and isinstance(value, str)) or (value, info.field_name) == (None, "tokenizer")):
            raise ValueError(f"give a folder, a hub id, or what transformers has loaded, not {value!r:.60}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.revision and not isinstance(self.model, str):
            raise ValueError("the model is already loaded, so `revision` can do nothing: remove it")
        if self.chat and not self.include_prompt:
            raise ValueError("`chat` wraps the prompt, which include_prompt=false leaves out: remove one")
        return self


class ReasoningGymOptions(Section):
    partial: bool = False
    """Pay reasoning-gym's own score, which gives some wrong answers a part. Only a full one is correct."""


OPTIONS: dict[str, type[Section]] = {
    "math": NoOptions,
    "countdown": NoOptions,
    "sudoku": SudokuOptions,
    "code": CodeOptions,
    "match": MatchOptions,
    "format": FormatOptions,
    "speed": NoOptions,
    "reward_model": RewardModelOptions,
    "reasoning_gym": ReasoningGymOptions,
}
_WITHOUT_TIMEOUT = ("countdown", "sudoku", "match", "format", "speed", "reward_model")


class RewardConfig(Section):
    """One entry of `rewards`. A bare string stands for its name."""

    name: SkipValidation[str | Callable[..., Any]]
    """A built-in reward, `file.py:function`, `package.module:function`, or in Python a callable."""
    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """Its factor in the total reward."""
    options: dict[str, Any] = {}
    """A built-in reward's settings, or keyword arguments for your function."""
    timeout: float | None = Field(None, gt=0, le=86_400)
    """Seconds for one sample of `math` (5), `code` or `reasoning_gym` (15), or for one call of your function (60)."""
    verdict: bool | None = None
    """Whether your function decides accuracy. A reward of 1 or more is then a correct answer."""
    thread_safe: bool | None = None
    """Whether your function gives the same values on any thread, so that `batches_ahead` may run it in the update."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _known(self) -> Self:
        if callable(self.name) or ":" in str(self.name):
            return self
        if not isinstance(self.name, str):
            raise ValueError(f"A reward's name is text, not {self.name!r}.")
        if self.name not in OPTIONS:
            raise ValueError(
                f"Unknown reward {self.name!r}.{suggest(self.name, OPTIONS)} "
                "Name your own as file.py:function or package.module:function, and a classifier as "
                "{name: reward_model, options: {model: FOLDER_OR_HUB_ID}}."
            )
        for key in ("verdict", "thread_safe"):
            if getattr(self, key) is not None:
                raise ValueError(f"`{key}` is for your own functions, and {self.name} is built in: remove it.")
        if self.timeout is not None and self.name in _WITHOUT_TIMEOUT:
            raise ValueError(f"The {self.name} reward takes no timeout: remove it.")
        validated(OPTIONS[self.name], self.options, f"options of the {self.name} reward: ")
        return self
