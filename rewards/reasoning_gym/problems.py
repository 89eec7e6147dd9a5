"""Makes reasoning-gym's problems, and says which of its tasks are allowed."""

import json
import os
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rl_dlm.errors import RewardError, suggest

from ..workers import Pool, Worker, cores

VERSION = "0.1.25"
# In that version, these graders give the model's text to eval(), directly or through sympy's parser. In a sandbox the
# text could still set its own score, since it would run inside the grader.
RUN_THE_ANSWER = (
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
)
_MAX_WORKERS = 8
_CHUNK, _CHUNK_SECONDS = 32, 600


class Problem(NamedTuple):
    """What rebuilds an item. A row stores this and never the item, parts of which some graders run as Python."""

    name: str
    config: str
    """The task's settings, as JSON."""
    seed: int
    digest: str
    """A digest of the question, to see that the rebuilt item is the same."""


Drawn = tuple[Problem, str, str | None]
"""A problem, its question, and its answer if it has just one."""


def digest_of(question: str) -> str:
    return xxhash.xxh3_64_hexdigest(question.encode())


def require_version() -> None:
    found = None
    with suppress(PackageNotFoundError):
        found = version("reasoning-gym")
    if found != VERSION:
        raise RewardError(
            f"This needs reasoning-gym {VERSION}{f', and not {found}' if found else ''}. "
            "In your clone, run: pip install '.[reasoning-gym]'"
        )


def make_pool() -> Pool:
    require_version()
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    # Some tasks iterate over sets of strings, so their items depend on the hash seed.
    environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    return Pool(lambda: Worker(command, env=environment), min(cores(), _MAX_WORKERS))


def refuse_unsafe(name: str) -> None:
    if name == "composite":
        raise RewardError("reasoning-gym's composite is not used here. List its tasks under data.mix.")
    if name in RUN_THE_ANSWER:
        instead = "Use the built-in countdown task" if name in ("countdown", "puzzle24") else "Choose another task"
        raise RewardError(f"reasoning-gym's {name} is refused: its grader runs the model's text as Python. {instead}.")


@cache
def _tasks() -> dict[str, list[str]]:
    with closing(make_pool()) as pool:
        return pool.map([["tasks"]], _CHUNK_SECONDS)[0]["result"]


def _check(name: str, config: Mapping[str, Any]) -> None:
    refuse_unsafe(name)
    if name not in (tasks := _tasks()):
        raise RewardError(f"reasoning-gym has no task {name!r}.{suggest(name, tasks.keys() - RUN_THE_ANSWER)}")
    known = set(tasks[name]) - {"seed", "size"}
    for key in config.keys() - known:
        advice = " Set seed and train_rows beside `config`." if key in ("seed", "size") else suggest(key, known)
        raise RewardError(f"reasoning-gym's {name} has no setting {key!r} here.{advice}")


def problems(name: str, config: Mapping[str, Any], first: int) -> Generator[Drawn | None, None, None]:
    """Yields the problem of each seed from `first` on, or None for one that gives no item."""
    _check(name, config)
    settings, workers = json.dumps(config, sort_keys=True, default=str), min(cores(), _MAX_WORKERS)
    with closing(make_pool()) as pool:
        for start in count(first, _CHUNK * workers):
            chunks = [list(range(start + _CHUNK * at, start + _CHUNK * (at + 1))) for at in range(workers)]
            replies = pool.map([["generate", name, settings, chunk] for chunk in chunks], _CHUNK_SECONDS)
            for chunk, reply in zip(chunks, replies, strict=True):
                if reply is None or "error" in reply:
                    cause = reply["error"] if reply else f"{_CHUNK} of them take over {_CHUNK_SECONDS} seconds"
                    raise RewardError(f"reasoning-gym's {name} makes no problems with this config: {cause}")
                for seed, item in zip(chunk, reply["result"], strict=True):
                    yield (Problem(name, settings, seed, digest_of(item[0])), item[0], item[1]) if item else None
