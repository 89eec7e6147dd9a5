"""Writes docs/reference.md, which lists every recipe key, command and flag. `make docs` runs it.

Keys, values and defaults come from the code. A key's meaning comes from its row in the manual, in a table whose first
column is headed "Key of `section`", so that it is written once.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rl_dlm.cli.main import app
from rl_dlm.data.config import SourceConfig
from rl_dlm.recipe.config import Recipe

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference.md"
INTRODUCTION = """\
# Reference

Every [recipe key](#recipe-keys), and every [command](#commands) with its flags. `make docs` generates this page.

## Recipe keys

`null` means that a key is off, or is worked out as its meaning says. [Recipes](recipes.md) explains the file format.
"""
TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    dict: "mapping",
    list: "list",
    tuple: "list",
}


class Row(NamedTuple):
    meaning: str
    link: str


def anchor(heading: str) -> str:
    """Returns the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.strip("# ").lower()).replace(" ", "-")


def documented_rows() -> dict[tuple[str, str], Row]:
    """Returns the manual's rows of keys, by the section that heads their table and by key."""
    rows = {}
    for page in sorted(set(DOCS.glob("*.md")) - {REFERENCE}):
        heading, section = "", None
        for line in re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL).splitlines():
            cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
            if not line.startswith("|"):
                heading, section = line if line.startswith("#") else heading, None
            elif cells[0].startswith("Key of "):
                section = cells[0].removeprefix("Key of ")
            elif section:
                meaning = cells[-1].replace("](#", f"]({page.name}#")
                link = f"[{heading.strip('# ')}]({page.name}#{anchor(heading)})"
                rows |= {(section, key): Row(meaning, link) for key in re.findall(r"`(\w+)`", cells[0])}
    return rows


def alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [each for member in get_args(annotation) for each in alternatives(member)]
    return [] if annotation is type(None) else [annotation]


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def sections(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """Yields the title and the keys of each section under `model`."""
    seen = {SourceConfig}  # an entry of `data.mix` has the keys of `data`
    for key, field in model.model_fields.items():
        kinds = [get_args(each)[0] if get_origin(each) is list else each for each in alternatives(field.annotation)]
        for index, section in enumerate(each for each in kinds if is_section(each) and each not in seen):
            seen.add(section)
            title, fields = f"`{prefix}{key}`", dict(section.model_fields)
            if index:  # a further kind of this section, which its name selects
                title += f", with `name: {fields.pop('name').default}`"
            yield title, fields
            yield from sections(section, f"{prefix}{key}.")


def values(field: FieldInfo) -> str:
    names = []
    for each in alternatives(field.annotation):
        if get_origin(each) is Literal:
            names += [f"`{value}`" for value in get_args(each)]
        elif name := "section" if is_section(each) else TYPE_NAMES.get(get_origin(each) or each):
            names.append(name)
    return ", ".join(dict.fromkeys(names))


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        return "its keys' defaults"
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def recipe_keys() -> Iterator[str]:
    rows, missing = documented_rows(), []
    for title, fields in sections(Recipe):
        if title == "`teacher`":
            yield from (f"### {title}", "", "It has the keys of `model`. See [Teachers](distillation.md#teachers).", "")
            continue
        if lacking := [key for key in fields if not rows.get((title, key), Row("", "")).meaning]:
            missing.append(f"'Key of {title}' needs a row with a meaning for: {', '.join(lacking)}")
            continue
        links = dict.fromkeys(rows[title, key].link for key in fields)
        yield from (f"### {title}", "", f"See {', '.join(links)}.", "")
        yield from ("| Key | Values | Default | Meaning |", "|---|---|---|---|")
        for key, field in fields.items():
            yield f"| `{key}` | {values(field)} | {default(field)} | {rows[title, key].meaning} |"
        yield ""
    if missing:
        raise SystemExit("\n".join(["The manual's tables are incomplete.", *missing]))


def commands() -> Iterator[str]:
    yield from ("## Commands", "")
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"### `rl-dlm {name}`", "", " ".join(command.help.split()), "")
        if command.params:
            yield from ("| Argument or flag | Default | Meaning |", "|---|---|---|")
            for param in command.params:
                spellings = [*param.opts, *param.secondary_opts]
                if param.param_type_name == "argument":
                    spellings = [param.metavar or param.name.upper()]
                shown = "" if param.default is None or param.default is False else f"`{param.default}`"
                names = ", ".join(f"`{each}`" for each in spellings)
                yield f"| {names} | {'required' if param.required else shown} | {param.help or ''} |"
            yield ""


def reference() -> str:
    return "\n".join([INTRODUCTION, *recipe_keys(), *commands()])


if __name__ == "__main__":
    REFERENCE.write_text(reference())
