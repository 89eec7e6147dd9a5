"""The `rewards` entries of a recipe, and the options of the built-in rewards."""

import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, field_validator, model_validator

from .errors import did_you_mean


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class NoOptions(_Settings):
    """The options of a reward that takes none."""


class SudokuOptions(_Settings):
    partial: bool = False
    """Reward the fraction of blank cells that are right. A changed clue still earns zero."""


class MatchOptions(_Settings):
    partial: bool = False
    """Reward the fraction of positions that hold the right character."""


class FormatOptions(_Settings):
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


class CodeOptions(_Settings):
    sandbox: Literal["bubblewrap", "limits_only"] = "bubblewrap"
    """`limits_only` runs programs without isolating them from your files or the network."""
    memory_mb: int = Field(1024, ge=64)
    """Address space of each process of a program."""
    processes: int = Field(16, ge=1)
    """Processes and threads that a program may have at once."""
    output_mb: int = Field(16, ge=1)
    """The limit on what a program may print, return from one call, or write to a file."""
    workers: int | None = Field(None, ge=1)
    """Programs that run at once. By default, one per core."""


OPTIONS: dict[str, type[_Settings]] = {
    "math": NoOptions,
    "countdown": NoOptions,
    "sudoku": SudokuOptions,
    "code": CodeOptions,
    "match": MatchOptions,
    "format": FormatOptions,
    "speed": NoOptions,
}
_NEVER_SLOW = ("countdown", "sudoku", "match", "format", "speed")


class RewardConfig(_Settings):
    """One entry of `rewards`. A bare string stands for its name."""

    name: SkipValidation[str | Callable[..., Any]]
    """A built-in reward, `file.py:function`, `package.module:function`, or in Python a callable."""
    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """Its factor in the total reward."""
    options: dict[str, Any] = {}
    """A built-in reward's settings, or keyword arguments for your function."""
    timeout: float | None = Field(None, gt=0, le=86_400)
    """Seconds for one sample of `math` (5) or `code` (15), or for one call of your function (60)."""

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
                f"Unknown reward {self.name!r}. {did_you_mean(self.name, OPTIONS)} "
                "Name your own as file.py:function or package.module:function."
            )
        if self.timeout is not None and self.name in _NEVER_SLOW:
            raise ValueError(f"The {self.name} reward takes no timeout: remove it.")
        known = OPTIONS[self.name].model_fields
        for key in self.options:
            if key not in known:
                raise ValueError(f"The {self.name} reward has no option {key!r}. {did_you_mean(key, known)}")
        try:
            OPTIONS[self.name](**self.options)
        except ValidationError as error:
            raise ValueError(f"Bad option for the {self.name} reward: {explain(error)}") from None
        return self


def explain(error: ValidationError) -> str:
    """Describes pydantic's first validation error on one line."""
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
