"""Finds run folders, reads their metrics, and groups the runs that differ only in their seeds into arms."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from rl_dlm.errors import UserError, suggest
from rl_dlm.runs.changes import dotted_keys
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.layout import METRICS

Lines = list[dict[str, Any]]
Arms = dict[str, list[Path]]
PHASES = ("seconds/rollout", "seconds/reward", "seconds/update")
SWEEP = "sweep.json"
"""In a sweep's folder: the names of each arm's runs, in the order of the grid."""
MAX_LABEL_KEYS, MAX_DEPTH = 3, 3
_NO_BEARING = re.compile(
    r"training\.(seed|output_dir|report_to|save_.*|eval_steps|allow_changed_data|load_best_model_at_end"
    r"|metric_for_best_model|greater_is_better|extra\.(run_name|project|trackio_.*|log.*|save_strategy))"
    r"|model\.(base|device)|rewards\.\d+\.(timeout|thread_safe)"
)


def read_metrics(run: Path) -> Lines:
    try:
        text = (run / METRICS).read_text(encoding="utf-8")
        # What follows the last newline is a line that a live run is still writing.
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except (OSError, ValueError) as error:
        inside = next(run.glob(f"*/{METRICS}"), None) if run.is_dir() else None
        hint = f" Name a run inside it, such as {inside.parent}." if inside else ""
        raise UserError(f"{run} is no run folder with a readable {METRICS}: {error}.{hint}") from None
    if not any("loss" in line for line in lines):
        raise UserError(f"{run} has not finished a step yet.")
    return lines


def series(lines: Lines, key: str) -> dict[int, float]:
    """Returns a metric by step. A number that was not finite is logged as null, and left out."""
    return {line["step"]: line[key] for line in lines if isinstance(line.get(key), int | float)}


def elapsed(lines: Lines) -> dict[int, float]:
    """Returns the training seconds up to each step, without evaluation."""
    seconds = accumulate(sum(line.get(phase, 0) for phase in PHASES) for line in lines)
    return {line["step"]: total for line, total in zip(lines, seconds, strict=True)}


def metric_names(logs: Sequence[Lines]) -> list[str]:
    names = (key for lines in logs for line in lines for key, value in line.items() if isinstance(value, int | float))
    return [name for name in dict.fromkeys(names) if name != "step"]


def known_metric(name: str, logs: Sequence[Lines]) -> str:
    """Returns a metric's name in metrics.jsonl. A held-out one may also be given as callbacks see it, as eval_NAME."""
    if (key := re.sub("^eval_", "eval/", name)) not in (names := metric_names(logs)):
        raise UserError(f"No run has logged the metric {name!r}.{suggest(key, names)}")
    return key


def default_metrics(logs: Sequence[Lines]) -> tuple[str, str]:
    """Chooses the held-out metric that says most, and the one that training optimises."""
    names = metric_names(logs)
    training = "reward" if "reward" in names else "loss"
    held_out = ("eval/accuracy", "eval/reward", "eval/teacher_divergence", "eval/loss")
    return next((key for key in held_out if key in names), training), training


def task_metrics(key: str, logs: Sequence[Lines]) -> dict[str, str]:
    """Returns the names under which the runs have logged a metric for single tasks, by task."""
    split, name = ("eval/", key.removeprefix("eval/")) if key.startswith("eval/") else ("", key)
    found = (re.fullmatch(f"{split}by_task/([^/]+)/{re.escape(name)}", each) for each in metric_names(logs))
    return dict(sorted((match[1], match[0]) for match in found if match))


def _in_natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / METRICS).exists():
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir(), key=_in_natural_order):
            yield from _runs_in(child, depth - 1)


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Lists the runs that these folders are, or hold."""
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (found := list(_runs_in(folder, MAX_DEPTH))):
            raise UserError(f"{folder} is no run folder, and holds none: there is no {METRICS} in it.")
        runs |= {run.resolve(): run for run in found}
    return list(runs.values())


def curve_settings(keys: dict[str, Any]) -> dict[str, str]:
    """Returns those of a recipe's dotted keys that bear on its curve."""
    return {key: str(value) for key, value in keys.items() if not _NO_BEARING.fullmatch(key)}


def stored_keys(run: Path) -> dict[str, Any]:
    """Returns a run's settings by dotted key. A fork's include where each of them changed, and from what."""
    folder = RunFolder(run)
    keys = dotted_keys(recipe) if (recipe := folder.read_recipe()) else {"run": run.absolute()}
    for number, fork in enumerate(folder.read_forks()):
        before = {
            key: values[0] for key, values in fork["changes"].items() if key != "training.max_steps" or _decays(keys)
        }
        if earlier := curve_settings(before) | {key: before[key] for key in before.keys() & {"training.seed"}}:
            name = f"fork{number + 1}" if number else "fork"
            keys |= {f"{name}.step": fork["step"]} | {f"{name}.before.{key}": value for key, value in earlier.items()}
    return keys


def _decays(keys: dict[str, Any]) -> bool:
    return keys.get("training.lr_scheduler_type") != "constant"


def _short(values: Sequence[str]) -> list[str]:
    """Leaves out the folder that paths share. Any other value stays whole, also one with slashes."""
    folders = [str(Path(value).parent) for value in values if value.startswith("/")]
    shared = os.path.commonpath(folders) if folders else "/"
    is_folder = shared != "/" and os.path.isdir(shared)  # noqa: PTH112 (`Path` raises for a long text)
    return [value.removeprefix(f"{shared}/") if is_folder else value for value in values]


def _labels(arms: Sequence[dict[str, str]]) -> list[str]:
    """Labels arms by the keys that differ between them. Of many such keys, it takes a few that tell them apart."""

    def count(keys: Sequence[str]) -> int:
        return len({tuple(arm.get(key, "null") for key in keys) for arm in arms})

    differing = [key for key in dict.fromkeys(key for arm in arms for key in arm) if count([key]) > 1]
    plain = [key for key in differing if not re.match(r"fork\d*\.before\.", key)]
    keys = plain if len(plain) <= MAX_LABEL_KEYS else [key for key in plain if key.startswith("fork")]
    while count(keys) < count(differing):
        keys.append(max([*plain, *differing], key=lambda key: count([*keys, key])))
    columns = {key: _short([arm.get(key, "null") for arm in arms]) for key in keys}
    return [
        ", ".join(
            f"{key}={column[index]}" for key, column in columns.items() if key in arm or not key.startswith("fork")
        )
        for index, arm in enumerate(arms)
    ]


def _arms_of_sweep(runs: Sequence[Path]) -> Arms | None:
    """Returns the arms as a sweep has named and ordered them, if all the runs are of one."""
    parent, by_path = runs[0].resolve().parent, {run.resolve(): run for run in runs}
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        arms = {
            label: [by_path[parent / name] for name in names if parent / name in by_path]
            for label, names in json.loads((parent / SWEEP).read_bytes())["arms"].items()
        }
        alike = ({frozenset(curve_settings(stored_keys(run)).items()) for run in paths} for paths in arms.values())
        if sum(map(len, arms.values())) == len(runs) and all(len(settings) <= 1 for settings in alike):
            return {label: paths for label, paths in arms.items() if paths}
    return None


def by_inputs(arms: Arms) -> Arms:
    """Splits each arm whose runs had other rows, starting weights or files of the user's functions."""
    split = Arms()
    for label, runs in arms.items():
        inputs = {run: RunFolder(run).read_inputs() for run in runs}
        groups: dict[str, list[Path]] = {}
        weights = {run: found.get("models", {}).get("model.name") for run, found in inputs.items()}
        for run, found in inputs.items():
            start = weights[run] or next(filter(None, weights.values()), None)
            found = found or next(filter(None, inputs.values()), {})  # early runs have no such record
            rows = [found.get("data", {}).get(part) for part in ("train", "eval")]
            groups.setdefault(repr([start, rows, sorted(found.get("files", {}).values())]), []).append(run)
        named = {f"{label}, inputs of {paths[0]}": paths for paths in groups.values()}
        split |= named if len(groups) > 1 else {label: runs}
    return split


def arms_of(runs: Sequence[Path]) -> Arms:
    """Runs that differ only in their seeds, and in how they were saved and watched, are one arm."""
    if named := _arms_of_sweep(runs):
        return by_inputs(named)
    groups: dict[frozenset[tuple[str, str]], tuple[dict[str, str], list[Path]]] = {}
    for run in runs:
        settings = curve_settings(stored_keys(run))
        groups.setdefault(frozenset(settings.items()), (settings, []))[1].append(run)
    labels, arms = _labels([settings for settings, _ in groups.values()]), Arms()
    for label, (_, paths) in zip(labels, groups.values(), strict=True):
        arms.setdefault(label or paths[0].absolute().name, []).extend(paths)
    return by_inputs(arms)
