"""Figures that compare runs, estimators, and the values of a swept setting."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rl_dlm.errors import UserError
from rl_dlm.training.run_folder import RunFolder, dotted_keys

Lines = list[dict[str, float]]
MAX_LABEL_KEYS = 3
_NO_BEARING = re.compile(
    r"training\.(seed|output_dir|report_to|save_.*|eval_steps|logging_steps|allow_changed_data"
    r"|extra\.(run_name|project|trackio_.*|log.*|save_strategy))|model\.(base|device)|rewards\.\d+\.timeout"
)
PHASES = {"seconds/rollout": "0.25", "seconds/reward": "0.55", "seconds/update": "0.8"}
# Names come from users, and a dollar sign in one is no formula.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}


def read_metrics(run: Path) -> Lines:
    try:
        text = (run / "metrics.jsonl").read_text(encoding="utf-8")
        # What follows the last newline is a line that a live run is still writing.
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except (OSError, ValueError) as error:
        raise UserError(f"{run} is no run folder with a readable metrics.jsonl: {error}") from None
    if not any("loss" in line for line in lines):
        raise UserError(f"{run} has not finished a step yet.")
    return lines


def _settings(run: Path) -> dict[str, str]:
    """Returns the keys of a run's recipe that bear on its curve."""
    keys = dotted_keys(recipe) if (recipe := RunFolder(run).read_recipe()) else {"run": run.absolute()}
    return {key: str(value) for key, value in keys.items() if not _NO_BEARING.fullmatch(key)}


def _labels(arms: Sequence[dict[str, str]]) -> list[str]:
    """Labels arms by the keys that differ between them. Of many such keys, it takes a few that tell them apart."""

    def count(keys: Sequence[str]) -> int:
        return len({tuple(map(arm.get, keys)) for arm in arms})

    differing = [key for key in dict.fromkeys(key for arm in arms for key in arm) if count([key]) > 1]
    keys = differing if len(differing) <= MAX_LABEL_KEYS else []
    while count(keys) < len(arms):
        keys.append(max(differing, key=lambda key: count([*keys, key])))
    return [", ".join(f"{key}={Path(arm.get(key, 'null')).name}" for key in keys) for arm in arms]


def _arms(runs: Sequence[Path]) -> dict[str, list[Lines]]:
    """Runs that differ only in their seeds, and in how they were saved and watched, are one arm."""
    arms: dict[frozenset[tuple[str, str]], tuple[dict[str, str], list[Path]]] = {}
    for run in runs:
        settings = _settings(run)
        arms.setdefault(frozenset(settings.items()), (settings, []))[1].append(run)
    labels = _labels([settings for settings, _ in arms.values()])
    named = {}
    for label, (_, paths) in zip(labels, arms.values(), strict=True):
        label = label or paths[0].absolute().name
        label += f" ({paths[0]})" * (labels.count(label) > 1) + f" ({len(paths)} seeds)" * (len(paths) > 1)
        named[label] = list(map(read_metrics, paths))
    return named


def elapsed(lines: Lines) -> dict[float, float]:
    """Returns the training seconds up to each step, without evaluation."""
    seconds = np.cumsum([sum(line.get(phase, 0) for phase in PHASES) for line in lines])
    return {line["step"]: float(total) for line, total in zip(lines, seconds, strict=True)}


def _band(axes: Axes, seeds: list[Lines], key: str, by_time: bool, **style: Any) -> None:
    series = [{line["step"]: line[key] for line in lines if key in line} for lines in seeds]
    steps = sorted(set.intersection(*map(set, series)))
    values = np.array([[one[step] for step in steps] for one in series])
    clocks = [elapsed(lines) for lines in seeds]
    x = np.mean([[clock[step] for step in steps] for clock in clocks], axis=0) if by_time else steps
    axes.plot(x, values.mean(0), marker="o" if len(steps) < 30 else None, markersize=3, linewidth=1.3, **style)
    axes.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)


def _save(figure: Figure, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write the figure {path}: {error}") from None


@rc_context(STYLE)
def plot_runs(runs: Sequence[Path], path: Path) -> None:
    """Lines are means over seeds, and bands their range."""
    arms = _arms(runs)
    present = {key for seeds in arms.values() for lines in seeds for line in lines for key in line}
    training = "reward" if "reward" in present else "loss"
    held_out = next((key for key in ("eval/accuracy", "eval/reward", "eval/loss") if key in present), training)
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (by_step, by_time), (on_policy, phases) = figure.subplots(2, 2)
    for index, (name, seeds) in enumerate(arms.items()):
        _band(by_step, seeds, held_out, False, color=f"C{index}", label=name)
        _band(by_time, seeds, held_out, True, color=f"C{index}")
        _band(on_policy, seeds, training, False, color=f"C{index}")
        left = 0.0
        for phase, grey in PHASES.items():
            mean = float(np.mean([line.get(phase, 0) for lines in seeds for line in lines if "loss" in line]))
            phases.barh(index, mean, left=left, height=0.6, color=grey)
            left += mean
    label = held_out.replace("eval/", "held-out ")
    by_step.set(xlabel="step", ylabel=label)
    by_time.set(xlabel="training seconds", ylabel=label)
    on_policy.set(xlabel="step", ylabel=f"training {training}")
    phases.set(
        xlabel="seconds a step",
        yticks=range(len(arms)),
        yticklabels=[name.replace(", ", "\n") for name in arms],
        ylim=(len(arms) - 0.3, -1.2),
    )
    handles = [Patch(color=grey, label=phase.removeprefix("seconds/")) for phase, grey in PHASES.items()]
    phases.legend(handles=handles, ncols=3, loc="upper left")
    figure.legend(loc="outside upper center", ncols=1 if max(map(len, arms)) > 50 else 3)
    _save(figure, path)


@rc_context(STYLE)
def plot_variance(rows: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(13, 1.6 + 0.32 * len(rows)), layout="constrained")
    panels = {
        "gradient_variance": "gradient variance",
        "cosine": "cosine to the ELBO's gradient",
        "variance": "variance of the estimate",
        "positions": "positions a completion",
    }
    colours = ["C0" if row["unbiased"] else "0.7" for row in rows]
    for axes, (key, title) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        values, lows, highs = (np.array([row[name] for row in rows]) for name in (key, f"{key}_low", f"{key}_high"))
        axes.barh([row["estimator"] for row in rows], values, xerr=[values - lows, highs - values], color=colours)
        axes.set(xlabel=title, ylim=(len(rows) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=4)
    handles = [Patch(color="C0", label="unbiased for the block ELBO"), Patch(color="0.7", label="another quantity")]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, title="Bars are means, with 95% intervals")
    _save(figure, path)


def _label_points(axes: Axes, rows: Sequence[Mapping[str, Any]], x: str, y: str, **style: Any) -> None:
    """Points that nearly coincide share one label, since a sweep often has a flat stretch."""
    points = [(row[x], row[y]) for row in rows]
    places = np.array(points) / np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    groups: dict[int, list[str]] = defaultdict(list)
    for index, row in enumerate(rows):
        near = (first for first in groups if np.abs(places[first] - places[index]).max() < 0.05)
        groups[next(near, index)].append(str(row["value"]))
    for first, group in groups.items():
        axes.annotate(", ".join(group), points[first], textcoords="offset points", fontsize=8, **style)


@rc_context(STYLE)
def plot_sweep(curves: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """Plots a curve for each model from its evaluation reports, one for each swept value."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    first = next(iter(curves.values()))[0]
    key = "accuracy" if "accuracy" in first else "reward"
    costs = {"tokens_per_pass": "tokens per forward pass", "seconds": "seconds"}
    for axes, (cost, title) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        for name, rows in curves.items():
            x, y = [row[cost] for row in rows], [row[key] for row in rows]
            edges = np.array([[row.get(f"{key}_{side}") for row in rows] for side in ("low", "high")], float)
            errors = np.abs(edges - y)  # NaN, and so no bar, where there is no interval
            axes.errorbar(x, y, errors, marker="o", markersize=4, capsize=2, linewidth=1.2, label=name)
        # Labels come after all curves, since what counts as near depends on the final limits.
        for index, rows in enumerate(curves.values()):
            offset = (5, -10 if index % 2 else 4)  # a model's curve often meets its base's
            _label_points(axes, rows, cost, key, xytext=offset, color=f"C{index}")
        axes.set(xlabel=title)
    figure.axes[0].set(ylabel=key)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        title=f"Points are values of {first['swept']}, with 95% intervals",
    )
    _save(figure, path)
