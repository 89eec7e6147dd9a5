"""A recipe before it is typed: parses its YAML, makes its input paths absolute, and applies changes to it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from rl_dlm.data.config import is_hub_id
from rl_dlm.errors import UserError
from rl_dlm.methods.table import OBJECTIVES
from rl_dlm.models.config import SELF
from rl_dlm.runs.layout import SCRIPT
from rl_dlm.section import by_name

MAX_VALUES = 10_000
MODEL_KEYS = [f"objective.{key}" for section in OBJECTIVES for key in section.model_keys]
"""The methods' dotted keys that name a model."""

# Keys whose values are input paths; * stands for any index of a list.
_SOURCE = r"data\.(mix\.\d+\.)?(train|eval)(\.name)?"
_MODEL = "|".join([r"(model|teacher)(\.name|\.base)?", r"eval\.perplexity_model", *map(re.escape, MODEL_KEYS)])
_FUNCTION = (
    r"(rewards\.\d+|estimator|objective)(\.name)?|objective\.advantage|(eval\.)?sampling\.order"
    r"|turns\.(respond|tools|environment)(\..+)?"
)


class _Loader(yaml.SafeLoader):
    """Reads `3e-6` as a number, and refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML, or not saved as UTF-8: {' '.join(str(error).split())}") from None


def _anchor_path(key: str, value: str, folder: Path) -> str:
    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    if value == SCRIPT or (value == SELF and key.startswith("teacher")):
        return value
    if re.fullmatch(_FUNCTION, key) and (match := re.fullmatch(r"(.+\.py)(:.*)", value)):
        return absolute(match[1]) + match[2]
    if key == "training.deepspeed" and value.endswith(".json"):
        return absolute(value)
    if re.fullmatch(_MODEL, key):
        # A hub id may hold dots, or have no owner.
        return absolute(value) if (folder / value).exists() or value.startswith((".", "~")) else value
    return absolute(value) if re.fullmatch(_SOURCE, key) and value and not is_hub_id(value, folder) else value


def anchored(tree: Any, key: str, folder: Path) -> Any:
    """Copies a tree with its input paths made absolute. It counts values, since YAML aliases can nest without bound."""
    budget = MAX_VALUES

    def copy(value: Any, key: str) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or key.count(".") > 20:
            raise UserError(f"A recipe holds at most {MAX_VALUES:,} values, 20 deep. Put data in a file of its own.")
        prefix = f"{key}." if key else ""
        if isinstance(value, dict):
            return {name: copy(inner, f"{prefix}{name}") for name, inner in value.items()}
        if isinstance(value, list):
            return [copy(inner, f"{prefix}{index}") for index, inner in enumerate(value)]
        return _anchor_path(key, value, folder) if isinstance(value, str) else value

    return copy(tree, key)


def anchor_reward_models(tree: dict[str, Any], folder: Path) -> None:
    """Makes reward models' paths absolute. The same options of a user's function stay as they are."""
    for entry in tree["rewards"] if isinstance(tree.get("rewards"), list) else ():
        match entry:
            case {"name": "reward_model", "options": dict(options)}:
                for key in options.keys() & {"model", "tokenizer"}:
                    options[key] = anchored(options[key], "model", folder)


def laid_over(parent: Any, child: Any) -> Any:
    """Merges sections key by key. `null` removes a section or a list, and any other value replaces the parent's."""
    if not isinstance(child, dict) or not isinstance(parent, dict | str):
        return child
    section = by_name(parent)
    removed = {key for key, value in child.items() if value is None and isinstance(section.get(key), dict | list)}
    both = section | {key: laid_over(section.get(key), value) for key, value in child.items()}
    return {key: value for key, value in both.items() if key not in removed}


def path_override(key: str, path: Path) -> str:
    return f"{key}={json.dumps(str(path.absolute()), ensure_ascii=False)}"


def override(tree: dict[str, Any], text: str) -> None:
    key, equals, raw = text.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"{key!r} is no override. Write key=value, such as training.max_steps=10.")
    if key == "extends":
        raise UserError("`extends` is a key of a recipe's file, and no override. Name that recipe in the command.")
    *parents, last = key.split(".")
    node: Any = tree
    try:
        for part in parents:
            index: Any = int(part) if isinstance(node, list) else part
            child = node[index] if isinstance(node, list) else node.get(index)
            # A bare name stands for a section with only that key.
            node[index] = {} if child is None else by_name(child)
            node = node[index]
        node[int(last) if isinstance(node, list) else last] = anchored(parse_yaml(raw, key), key, Path.cwd())
    except UserError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError):
        raise UserError(f"{key}: the recipe has no such section or list entry. Entries count from 0.") from None
