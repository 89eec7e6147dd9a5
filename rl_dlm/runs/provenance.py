"""What a run's result depends on besides its recipe: package versions, its rows, and the user's files."""

import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import xxhash

from rl_dlm.errors import UserError

PACKAGES = ("rl-dlm", "torch", "transformers", "peft", "accelerate", "deepspeed", "numpy", "math-verify", "tokenizers")


def _plain(value: Any) -> Any:
    """Stands in for what JSON lacks. An object's repr may hold its address, which differs from run to run."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _of_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    digest = xxhash.xxh3_64()
    for row in rows:
        digest.update(json.dumps(sorted(dict(row).items()), default=_plain, skipkeys=True).encode())
    return f"{len(rows)} rows, {digest.hexdigest()}"


def _source_files(functions: Iterable[Any]) -> Iterator[Path]:
    for function in functions:
        if not isinstance(function, str):
            with suppress(TypeError):  # compiled code has no file
                function = getattr(function, "func", function)
                yield Path(inspect.getfile(function if inspect.isroutine(function) else type(function)))
        elif match := re.fullmatch(r"(.+):[^:]+", function):
            yield Path(getattr(sys.modules.get(match[1]), "__file__", None) or match[1]).expanduser()


def provenance(train: Sequence[Mapping], held_out: Sequence[Mapping], functions: Iterable[Any]) -> dict[str, Any]:
    """Describes a run's inputs. `functions` are its rewards, loss and so on, as names or callables."""
    packages = {"python": sys.version.split()[0]}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    paths = sorted({path.absolute() for path in _source_files(functions) if path.is_file()})
    files = {str(path): xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths}
    return {"packages": packages, "data": {"train": _of_rows(train), "eval": _of_rows(held_out)}, "files": files}


def changed_inputs(before: Mapping[str, Any], now: Mapping[str, Any], allow_changed_data: bool) -> list[str]:
    """Describes what has changed since a run last started. Refuses other training rows, unless they are allowed."""

    def changes(kind: str) -> dict[str, str]:
        old = before.get(kind, {})
        return {name: f"{old[name]} -> {new}" for name, new in now[kind].items() if old.get(name, new) != new}

    data = changes("data")
    if "train" in data and not allow_changed_data:
        raise UserError(
            f"The training data is not what this run has trained on ({data['train']}). Its order would change, and "
            "with `holdout`, trained rows could become held-out ones. Restore the data, or accept it with "
            "training.allow_changed_data=true."
        )
    return [
        *(f"changed {'training' if split == 'train' else 'held-out'} data: {change}" for split, change in data.items()),
        *(f"a changed file, {path}" for path in changes("files")),
        *(f"another version of {name}: {change}" for name, change in changes("packages").items()),
    ]
