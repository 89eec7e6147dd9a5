"""Runs reasoning-gym. As a script, it reads a JSON request on each line, and prints a reply."""

import dataclasses
import json
import operator
import random
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any

import numpy as np
from reasoning_gym.factory import DATASETS, create_dataset

# Items come from data sets of this size, since some tasks make all of theirs at once, and others are slow to set up.
SIZE = 32
# These graders give a full score to wrong answers. Each test is of an answer and the gold, in lower case.
ALSO_REQUIRED: dict[str, Callable[[str, str], bool]] = {
    "game_of_life_halting": operator.eq,  # it takes any text
    "complex_arithmetic": lambda answer, _: "nan" not in answer,
    "number_sorting": lambda answer, _: "nan" not in answer,
    "gsm_symbolic": lambda answer, gold: bool(re.search(r"-\W?\d", answer)) == gold.startswith("-"),
}


def _seed_globals(seed: int) -> None:
    """A few tasks draw from the global generators, which nothing else in this process uses."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


@lru_cache(maxsize=16)
def _dataset(name: str, config: str, first: int) -> Any:
    _seed_globals(first)
    return create_dataset(name, **json.loads(config), seed=first, size=SIZE)


@lru_cache(maxsize=256)
def _item(name: str, config: str, seed: int) -> tuple[Any, dict[str, Any]]:
    """Returns an entry with its grader, which may read the config."""
    dataset = _dataset(name, config, seed - seed % SIZE)
    _seed_globals(seed)
    return dataset.score_answer, dataset[seed % SIZE]


def tasks() -> dict[str, list[str]]:
    """Lists each task's settings."""
    return {name: [field.name for field in dataclasses.fields(config)] for name, (_, config) in DATASETS.items()}


def generate(name: str, config: str, seeds: list[int]) -> list[Any]:
    """Returns each item's question and answer, or None where the task fails to make one. Raises if it makes none."""
    problems: list[Any] = []
    for seed in seeds:
        try:
            entry = _item(name, config, seed)[1]
            problems.append([entry["question"], None if entry["answer"] is None else str(entry["answer"])])
        except Exception:
            problems.append(None)
            if problems == [None] * len(seeds):
                raise
    return problems


def score(name: str, config: str, seed: int, answer: str) -> list[Any]:
    """Returns the item's question, and the answer's score."""
    score_answer, entry = _item(name, config, seed)
    if name in ALSO_REQUIRED and not ALSO_REQUIRED[name](answer.lower(), entry["answer"].lower()):
        return [entry["question"], 0.0]
    try:
        return [entry["question"], float(score_answer(answer, entry))]
    except Exception:  # some graders raise on an answer that they cannot parse
        return [entry["question"], 0.0]


def main() -> None:
    functions: dict[str, Any] = {function.__name__: function for function in (tasks, generate, score)}
    print(flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with redirect_stdout(sys.stderr):
                reply = {"result": functions[name](*arguments)}
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
