"""Loads, names and calls a user's own reward, estimator, loss, advantage or unmasking order."""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, SkipValidation, create_model

from rl_dlm.errors import UserError, suggest
from rl_dlm.secrets import REFERENCE, redacted, remember
from rl_dlm.section import Section, validated

Function = Callable[..., Any]
Choice = Annotated[str | Function, SkipValidation]
"""A built-in name, `file.py:name`, `package.module:name`, or in Python a callable. `check_choice` validates it."""


def load_function(reference: str) -> Callable[..., Any]:
    """Imports the callable that `reference` names. A file runs once, however many of its functions are used."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"Cannot load {reference!r}: write it as file.py:name or package.module:name.")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {reference!r}: importing it raised {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{source} has no function {name!r}.{suggest(name, public)}")
    function = getattr(module, name)
    if not callable(function):
        raise UserError(f"{reference} is a {type(function).__name__}, not a function.")
    return function


def _import_module(name: str) -> ModuleType:
    _append_to_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    # Keyed by path and content: a file named math.py shadows nothing, and an edited file is read again.
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        _append_to_path(path.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _append_to_path(folder: Path) -> None:
    """Puts a folder last on `sys.path`, so that the user's code can import its neighbours but hides no package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@cache
def _load(reference: str, working_folder: Path) -> Function:
    """Loads a function once, so that editing its file does not change a run that is under way."""
    return load_function(reference)


def is_custom(choice: Choice) -> bool:
    return callable(choice) or ":" in choice


def function_of(choice: Choice) -> Function:
    return choice if callable(choice) else _load(choice, Path.cwd())


def name_of(choice: Any) -> str:
    """Returns a name for messages and for the run folder, which is the same in every process."""
    if isinstance(choice, str):
        return choice
    if isinstance(choice, partial):
        keywords = redacted({"options": choice.keywords})["options"]
        plain = (f"{key}={value!r}" for key, value in keywords.items() if isinstance(value, str | int | float))
        return f"{name_of(choice.func)}({', '.join(plain)})"
    return getattr(choice, "__qualname__", type(choice).__qualname__)


def check_choice(kind: str, choice: Any, built_in: Collection[str]) -> Choice:
    """Returns a built-in name or a function that loads, and raises a ValueError for anything else."""
    if callable(choice) or (isinstance(choice, str) and ":" in choice):
        function_of(choice)
    elif not isinstance(choice, str) or choice not in built_in:
        raise ValueError(f"unknown {kind} {choice!r}.{suggest(str(choice), built_in)} Your own is written file.py:name")
    return choice


def options_model(function: Function, inputs: int) -> type[BaseModel]:
    """Makes a section of a function's options: its parameters after the first `inputs`."""
    parameters = list(inspect.signature(function).parameters.values())[inputs:]
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # an annotation that is only for a type checker, or a callable object
        hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {
        p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return create_model("Options", __base__=_AnyOptions if takes_any else _Options, **fields)


class _Options(Section, arbitrary_types_allowed=True):
    pass


class _AnyOptions(_Options, extra="allow"):
    pass


def from_environment(options: Any) -> Any:
    """Returns options with the value of the environment variable NAME in place of each `env:NAME`."""
    if isinstance(options, dict | list):
        keys = options if isinstance(options, dict) else range(len(options))
        changed = {key: value for key in keys if (value := from_environment(options[key])) is not options[key]}
        options = copy(options) if changed else options  # a script may share a list or a dict with its function
        for key, value in changed.items():
            options[key] = value
    if not (isinstance(options, str) and (match := REFERENCE.fullmatch(options))):
        return options
    if match[1] not in os.environ:
        raise UserError(f"An option is {options}, and that environment variable is not set. Export {match[1]}.")
    return remember(os.environ[match[1]])


def resolve_options(name: str, model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every option of the function `name`, or raises a ValueError that names a wrong one."""
    return dict(validated(model, from_environment(dict(given)), f"options of {name}: "))


def call(kind: str, choice: Choice, /, *inputs: Any, **options: Any) -> Any:
    """Calls a user's function. An exception becomes an error that names the function and the line."""
    try:
        return function_of(choice)(*inputs, **options)
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        where = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        raise UserError(f"The {kind} {name_of(choice)} raised {type(error).__name__}{where}: {error}") from error


def describe_result(value: Any) -> str:
    """Says what a function returned, for an error about its shape."""
    return f"the shape {list(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
