"""What a run's result depends on besides its recipe: package versions, its models, its rows, and the user's files."""

import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from rl_dlm.errors import UserError
from rl_dlm.runs.integrity import checksum

PACKAGES = ("rl-dlm", "torch", "transformers", "peft", "accelerate", "deepspeed", "numpy", "math-verify", "tokenizers")
LOADED_MODEL, LOADED_TEACHER = "the loaded model", "teacher.weights"
"""These stand in place of a recipe's key for a model that a script passed as an object."""
OTHER_WEIGHTS = (
    "The weights of {} are not those that this run started from. Give it those, wherever they are now, "
    "or start a new run."
)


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
                yield Path(
                    inspect.getfile(
                        function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
                    )
                )
        elif match := re.fullmatch(r"(.+):[^:]+", function):
            yield Path(getattr(sys.modules.get(match[1]), "__file__", None) or match[1]).expanduser()


def of_tokenizer(tokenizer: Any, rows: Iterable[Mapping]) -> str:
    """Returns a fingerprint of the chat template, and of how the first prompts' text is encoded.

    The rendered prompts would not do, since a template may write today's date.
    """
    ids = tokenizer and [tokenizer.encode(str(row["prompt"]), verbose=False) for row in islice(rows, 100)]
    return xxhash.xxh3_64_hexdigest(repr([getattr(tokenizer, "chat_template", None), ids]).encode())


@cache
def _packages() -> dict[str, str]:
    packages = {"python": sys.version.split()[0]}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    return packages


def provenance(
    train: Sequence[Mapping], held_out: Sequence[Mapping], functions: Iterable[Any], others: Iterable[Path]
) -> dict[str, Any]:
    """Describes a run's inputs. `functions` are its rewards, loss and so on, and `others` further files it reads."""
    paths = sorted({path.absolute() for path in (*_source_files(functions), *others) if path.is_file()})
    files = {str(path): checksum(path) for path in paths}
    return {
        "packages": dict(_packages()),
        "data": {"train": _of_rows(train), "eval": _of_rows(held_out)},
        "files": files,
    }


def changed_inputs(before: Mapping[str, Any], now: Mapping[str, Any], training: Mapping[str, Any]) -> list[str]:
    """Describes what has changed since a run last started. Refuses other weights, and other data unless allowed."""

    def changes(kind: str) -> dict[str, str]:
        old = before.get(kind, {})
        return {name: f"{old[name]} -> {new}" for name, new in now.get(kind, {}).items() if old.get(name, new) != new}

    if key := next(iter(changes("models")), None):
        raise UserError(OTHER_WEIGHTS.format(key))
    data = changes("data")
    reasons = {
        "train": "The training data is not what this run has trained on ({}). Its order would change, and with "
        "`holdout`, trained rows could become held-out ones. Restore the data",
        "prompts": "The training prompts no longer encode as they did ({}). Restore the tokenizer and chat template",
    }
    if training.get("metric_for_best_model"):
        reasons["eval"] = "The held-out data is not what chose this run's best checkpoint ({}). Restore the data"
    for kind, reason in reasons.items():
        if kind in data and not training["allow_changed_data"]:
            raise UserError(f"{reason.format(data[kind])}, or accept it with training.allow_changed_data=true.")
    old_files = {(Path(path).name, digest) for path, digest in before.get("files", {}).items()}  # they may have moved
    edited = [path for path, digest in now.get("files", {}).items() if (Path(path).name, digest) not in old_files]
    return [
        *(f"changed {'held-out' if kind == 'eval' else 'training'} data: {change}" for kind, change in data.items()),
        *(f"a changed file, {path}" for path in edited if Path(path).name in dict(old_files)),
        *(f"another version of {name}: {change}" for name, change in changes("packages").items()),
    ]
