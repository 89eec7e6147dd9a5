"""Runs a recipe over a grid of overrides and seeds, a folder and a process for each run."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import chain, product
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import xxhash
import yaml

from rl_dlm.analysis.runs import SWEEP, Arms, curve_settings, known_metric, read_metrics
from rl_dlm.distributed import launch
from rl_dlm.errors import Interrupted, UserError, printable
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import Verb, resolve
from rl_dlm.runs.changes import dotted_keys, has_moved
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.paths import input_paths
from rl_dlm.secrets import redacted

MAX_RUNS = 1000
_MAX_NAME = 100  # characters of a folder's name, before its seed
_DECIDED = {"training.seed": "--seeds", "training.output_dir": "--output-dir"}


class PlannedRun(NamedTuple):
    arm: str
    folder: Path
    recipe: Recipe
    """The recipe as it was checked. The run uses this one, whatever becomes of the file."""
    is_done: bool


def _as_yaml(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return text.strip()[1:-1]


def _folder_name(settings: Sequence[str]) -> str:
    """Names an arm's folders by its settings alone, so that a grid can grow. No shell or YAML needs it quoted."""
    plain = "_".join(setting.removeprefix("training.").replace("=", "-", 1) for setting in settings)
    if len(plain) <= _MAX_NAME and re.fullmatch(r"[a-z0-9_.+-]*", plain):
        return plain
    readable = re.sub(r"[^A-Za-z0-9_.+-]+", "-", plain)[-_MAX_NAME:].strip("-.")
    return f"{readable}_{xxhash.xxh32_hexdigest(plain.encode())}"


def _arm_settings(grid: Sequence[tuple[str, Sequence[Any]]], overrides: Sequence[str], seeds: int) -> list[list[str]]:
    keys, fixed = [key for key, _ in grid], [text.partition("=")[0] for text in overrides]
    for key in (key for key in keys if (keys + fixed).count(key) > 1):
        raise UserError(f"{key} is given twice. Give all its values in one --grid, and no override of it.")
    for key in _DECIDED.keys() & {*keys, *fixed}:
        raise UserError(f"A sweep sets {key} for each run. Use {_DECIDED[key]}.")
    if (count := seeds * prod(len(values) for _, values in grid)) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    for key, values in grid:
        if redacted(values, path=tuple(key.split("."))) != list(values):
            raise UserError(f"--grid {key} holds a secret, which would name folders. Write env:NAME in its place.")
    return list(map(list, product(*([f"{key}={_as_yaml(value)}" for value in values] for key, values in grid))))


def _run_folder(sweep: Path, settings: list[str], seed: int) -> Path:
    return sweep / "_".join(filter(None, [_folder_name(settings), f"seed-{seed}"]))


def plan(
    name: str,
    verb: Verb,
    overrides: Sequence[str],
    grid: Sequence[tuple[str, Sequence[Any]]],
    seeds: Sequence[int],
    folder: Path,
) -> list[PlannedRun]:
    """Checks every recipe and folder before anything runs. A seed's runs come together, to pair up early."""
    arms: dict[str, list[str]] = {}
    recipes: dict[str, Recipe] = {}
    seen: dict[frozenset[tuple[str, str]], str] = {}
    for settings in _arm_settings(grid, overrides, len(seeds)):
        label = ", ".join(settings) or Path(name).stem
        try:
            started = (RunFolder(_run_folder(folder, settings, seed)).read_recipe() for seed in seeds)
            # All of an arm's runs get the defaults of one that has been started.
            recipe = resolve(load_recipe(name, [*overrides, *settings]), verb, next(filter(None, started), None))
        except UserError as error:
            raise UserError(f"With {label}: {error}" if settings else str(error)) from None
        if (curve := frozenset(curve_settings(dotted_keys(recipe.resolved())).items())) in seen:
            raise UserError(f"{seen[curve]} and {label} would train alike. Remove one from the grid.")
        seen[curve], arms[label], recipes[label] = label, settings, recipe
    runs = []
    for seed, (label, settings) in product(seeds, arms.items()):
        run = _run_folder(folder, settings, seed)
        own = recipes[label].training.model_copy(update={"seed": seed, "output_dir": str(run)})
        recipe = recipes[label].model_copy(update={"training": own})
        runs.append(PlannedRun(label, run, recipe, _is_done(RunFolder(run), recipe)))
    return runs


def _is_done(folder: RunFolder, recipe: Recipe) -> bool:
    """Says whether a run has nothing left to do. Refuses one that would differ from its arm's new runs."""
    if (stored := folder.read_recipe()) is None:
        return False
    old, new = (curve_settings(dotted_keys(each)) for each in (stored, recipe.resolved()))
    changed = (key for key in old | new if old.get(key) != new.get(key) and not has_moved(old.get(key), new.get(key)))
    changes = {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in changed}
    # Under a schedule that decays, a run that is extended is not the run that was longer from its start.
    training = recipe.training
    extends = training.lr_scheduler_type == "constant" and training.max_steps > stored["training"]["max_steps"]
    if refused := [line for key, line in changes.items() if not (extends and key == "training.max_steps")]:
        raise UserError(
            f"{folder.path} was started with other settings: {'; '.join(refused)}. "
            "Restore them, or choose another --output-dir."
        )
    return folder.is_finished and not changes


def arms_in(runs: Sequence[PlannedRun]) -> Arms:
    return {arm: [run.folder for run in runs if run.arm == arm] for arm in dict.fromkeys(run.arm for run in runs)}


def _record(folder: Path, arms: Mapping[str, Sequence[Path]]) -> None:
    names = {arm: [run.name for run in runs] for arm, runs in arms.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SWEEP).write_text(json.dumps({"arms": names}, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None


def _versions(runs: Sequence[PlannedRun]) -> dict[Path, tuple[int, int]]:
    """Returns the size and the time of the last change of each file that the runs read."""
    # An option may name a file that its function writes.
    paths = {path for run in runs for path in input_paths(run.recipe.resolved(), but_for="options")}
    paths = set(filter(os.path.exists, paths))
    files = filter(Path.is_file, chain(paths, *(path.glob("*") for path in paths)))
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}


def _start(verb: Verb, recipe: Recipe, processes: int) -> tuple[int, list[int]]:
    """Makes one run in a process of its own, which gets the recipe's secrets through its environment."""
    secrets: dict[str, str] = {}
    with TemporaryDirectory() as folder:  # an empty one, since a hub id would be looked for beside the recipe
        (file := Path(folder, "recipe.yaml")).write_text(yaml.safe_dump(recipe.resolved(secrets)), encoding="utf-8")
        os.environ.update(secrets)
        return launch.run_command([verb, "--resume", f"--processes={processes}", "--", str(file)])


def run_all(verb: Verb, runs: Sequence[PlannedRun], folder: Path, processes: int, metrics: Sequence[str]) -> list[Path]:
    """Starts or resumes each run that is not done. One that fails does not stop the others. Returns those.

    It stops if none of the first seed's runs has logged one of `metrics`.
    """
    if RunFolder(folder).stored_recipe():
        raise UserError(f"{folder} holds a run of its own. Choose another --output-dir for the sweep.")
    _record(folder, arms_in(runs))
    failed, arms = list[Path](), len(arms_in(runs))
    versions = _versions(runs[:arms])
    for number, run in enumerate(runs, 1):
        if number == arms + 1 and not failed:
            for metric in metrics:
                known_metric(metric, [read_metrics(each.folder) for each in runs[:arms]])
        print(printable(f"Run {number} of {len(runs)}: {run.folder}{', done' * run.is_done}"), file=sys.stderr)
        if run.is_done:
            continue
        now = _versions(runs[:arms])
        if edited := next((file for file in versions if now.get(file) != versions[file]), None):
            raise UserError(
                f"{edited} has changed since the sweep began, so later runs would differ from earlier ones. "
                "Restore it and repeat the command, or choose another --output-dir."
            )
        code, signals = _start(verb, run.recipe, processes)
        if signals:
            raise Interrupted("The sweep is stopped. The same command continues it.", signals[0])
        if code:
            failed.append(run.folder)
    return failed
