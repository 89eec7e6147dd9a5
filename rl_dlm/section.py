"""The base of every recipe section, and the words for what is wrong with one."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from rl_dlm.errors import UserError, excerpt, suggest

Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel):
    """Immutable settings that refuse unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuses a boolean where none belongs. YAML reads `yes` and `on` as true, and pydantic would make that a 1."""
        if isinstance(value, bool):
            kind = cls.model_fields[str(info.field_name)].annotation
            if not {bool, Any} & {kind, *get_args(kind)}:
                raise ValueError(f"this takes a number, a name or a section, and not {str(value).lower()}")
        return value


def by_name(value: Any) -> Any:
    """Reads a bare name as a section that has only that key."""
    return {"name": value} if isinstance(value, str) else value


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies `changes` to `base`. Inner sections are merged too, key by key."""
    inner = {
        key: base[key] | value
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | inner


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _key_paths(root: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in root.model_fields.items():
        yield (name,)
        for section in _sections(field.annotation):
            yield from ((name, *path) for path in _key_paths(section))


def _unknown_key(location: tuple[str, ...], root: type[BaseModel]) -> str:
    paths = list(dict.fromkeys(_key_paths(root)))
    if location in paths:
        return "unknown key. It belongs to another choice of this section's `name`."
    if elsewhere := [path for path in paths if path[-1] == location[-1]]:
        shortest = min(elsewhere, key=len)
        return f"unknown key. Did you mean {'.'.join(shortest)!r}?"
    return "unknown key." + suggest(location[-1], (path[-1] for path in paths if path[:-1] == location[:-1]))


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """Describes the mistakes on one line, each after its dotted key."""
    lines = []
    for mistake in error.errors():
        if mistake["type"] == "extra_forbidden":
            text = _unknown_key(tuple(part for part in mistake["loc"] if isinstance(part, str)), root)
        elif mistake["type"] == "missing":
            text = "this key is required."
        elif mistake["type"] == "value_error":
            text = mistake["msg"].removeprefix("Value error, ")
        else:
            text = f"{mistake['msg']}, not {excerpt(mistake['input'], 80)}."
        key = ".".join(map(str, mistake["loc"]))
        lines.append(f"{key}: {text}" if key else text)
    return " Also, ".join(lines)


def validated(section: type[Model], values: Any, context: str = "") -> Model:
    """Builds a section, or raises a UserError with the `context` and each mistake."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError(context + explain(error, section)) from None
