"""The recipe's `turns` section."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt, ValidationInfo, field_serializer, field_validator, model_validator

from rl_dlm.rewards.config import CodeOptions
from rl_dlm.section import Section
from rl_dlm.user_functions import Choice, check_choice, name_of

BUNDLED = {"respond": ("calculator",), "tools": ("calculator", "python"), "environment": ()}
MAX_RESULT_TOKENS = 512


def named(value: Any, name: Callable[[Any], str]) -> Any:
    """Puts names in place of functions. pydantic would write out the fields of a callable object, an API key too."""
    if callable(value):
        return name(value)
    if isinstance(value, dict):
        return {key: named(each, name) for key, each in value.items()}
    return [named(each, name) for each in value] if isinstance(value, list) else value


class TurnsConfig(Section):
    """Says what answers the model's turns, and when an episode must end."""

    respond: Choice | None = None
    """A function of the chat and the row that returns the next messages, or None. `calculator` answers `<<2+3>>`."""
    tools: list[Choice] = []
    """Functions that the model may call: your own, `calculator` or `python`."""
    environment: dict[str, Choice] | Choice | None = None
    """A class with `reset`, whose methods are tools. Or several by name, which a row's `environment` chooses from."""
    max_turns: PositiveInt | None = 8
    """The most turns that the model gets. Each has up to `sampling.max_new_tokens`."""
    max_tokens: PositiveInt | None = None
    """The most tokens after the prompt, in all turns and results together. By default the model's positions decide."""
    max_result_tokens: PositiveInt = MAX_RESULT_TOKENS
    """In place of a longer result of a tool, the model gets an error."""
    timeout: PositiveFloat = 60.0
    """Seconds for one call of your code."""
    thread_safe: bool = True
    """With false, a function that is not async runs on the main thread, one call at a time."""
    sandbox: CodeOptions = CodeOptions()
    """The limits of the tool `python`, which are those of the code reward."""

    @field_validator("respond", "tools", "environment", mode="before")
    @classmethod
    def _loads(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if name == "tools":
            value = choices = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
        elif name == "environment" and isinstance(value, dict):
            choices = list(value.values())
        else:
            choices = [] if value is None else [value]
        for choice in choices:
            check_choice(name.removesuffix("s"), choice, BUNDLED[name])
        return value

    @field_serializer("respond", "tools", "environment", when_used="json")
    def _by_name(self, value: Any) -> Any:
        return named(value, name_of)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.functions:
            raise ValueError("nothing answers the model. Set `respond`, `tools` or `environment`")
        if self.max_turns is None and self.max_tokens is None:
            raise ValueError("an episode needs a limit. Set `max_turns` or `max_tokens`")
        if not (self.tools or self.environments) and self.max_result_tokens != MAX_RESULT_TOKENS:
            raise ValueError("`max_result_tokens` is about tools, and there are none. Set `max_tokens` instead")
        if self.sandbox != CodeOptions() and "python" not in self.tools:
            raise ValueError("`sandbox` belongs to the tool python: add that to `tools`")
        return self

    @property
    def environments(self) -> dict[str | None, Choice]:
        """Each environment's factory, by the name that rows give it. A single one has none."""
        if isinstance(self.environment, dict):
            return {name: factory for name, factory in self.environment.items()}  # noqa: C416 (the keys' type widens)
        return {} if self.environment is None else {None: self.environment}

    @property
    def functions(self) -> list[Choice]:
        return [*([] if self.respond is None else [self.respond]), *self.tools, *self.environments.values()]
