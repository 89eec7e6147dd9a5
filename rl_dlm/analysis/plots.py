"""Figures that compare runs, estimators, and the values of a swept setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import zip_longest
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rl_dlm.analysis.runs import (
    PHASES,
    Lines,
    arms_of,
    default_metrics,
    elapsed,
    known_metric,
    read_metrics,
    series,
    task_metrics,
)
from rl_dlm.errors import UserError, one_line
from rl_dlm.runs.folder import RunFolder

GREYS = dict(zip(PHASES, ("0.25", "0.55", "0.8"), strict=True))
# Names come from users, and a dollar sign in one is no formula.
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
STYLE["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
MAX_TASK_PANELS, MAX_TASK_LINES = 12, 9


def _label(text: object, width: int) -> str:
    """Breaks a user's text into lines, so that all of it fits on the figure."""
    return fill(one_line(str(text)), width, break_on_hyphens=False)


def _band(axes: Axes, seeds: list[Lines], key: str, by_time: bool, width: float = 1.3, **style: Any) -> None:
    curves = [series(lines, key) for lines in seeds]
    steps = sorted(set.intersection(*map(set, curves)))
    values = np.array([[curve[step] for step in steps] for curve in curves])
    clocks = [elapsed(lines) for lines in seeds]
    x = np.mean([[clock[step] for step in steps] for clock in clocks], axis=0) if by_time else steps
    axes.plot(x, values.mean(0), marker="o" if len(steps) < 30 else None, markersize=3, linewidth=width, **style)
    axes.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)


def _save(figure: Figure, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write the figure {path}: {error}") from None


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}


def _curves(axes: Axes, arms: Mapping[str, list[Lines]], forks: Sequence[int], key: str, by_time: bool) -> None:
    """Draws each arm. A fork's curve starts as that of the run which it left, so it lies under the others."""
    for index, (seeds, fork) in enumerate(zip(arms.values(), forks, strict=True)):
        _band(axes, seeds, key, by_time, zorder=2 + 1 / (1 + fork), **_style(index))
        if fork:
            at = np.mean([elapsed(lines).get(fork, np.nan) for lines in seeds]) if by_time else fork
            axes.axvline(float(at), color=f"C{index}", linestyle=":", linewidth=0.8)
    label = key.replace("eval/", "held-out ") if key.startswith("eval/") else f"training {key}"
    axes.set(xlabel="training seconds" if by_time else "step", ylabel=_label(label, 40))


def _phases(axes: Axes, arms: Mapping[str, list[Lines]]) -> None:
    for index, seeds in enumerate(arms.values()):
        left = 0.0
        for phase, grey in GREYS.items():
            mean = float(np.mean([line.get(phase, 0) for lines in seeds for line in lines if "loss" in line]))
            axes.barh(index, mean, left=left, height=0.6, color=grey)
            left += mean
    axes.set(
        xlabel="seconds a step",
        yticks=range(len(arms)),
        yticklabels=[_label(name, 36) for name in arms],
        ylim=(len(arms) - 0.3, -1.2),
    )
    handles = [Patch(color=grey, label=phase.removeprefix("seconds/")) for phase, grey in GREYS.items()]
    axes.legend(handles=handles, ncols=3, loc="upper left")


@rc_context(STYLE)
def plot_arms(runs: Mapping[str, Sequence[Path]], path: Path, metrics: Sequence[str] = ()) -> None:
    """Draws each metric against steps and seconds, or else an overview. Lines are means over seeds, bands ranges."""
    arms = {
        label + f" ({len(paths)} seeds)" * (len(paths) > 1): list(map(read_metrics, paths))
        for label, paths in runs.items()
    }
    logs = [lines for seeds in arms.values() for lines in seeds]
    forks = [max((fork["step"] for fork in RunFolder(paths[0]).read_forks()), default=0) for paths in runs.values()]
    held_out, training = default_metrics(logs)
    keys = [known_metric(name, logs) for name in metrics] or [held_out]
    by_task = [name for key in keys for name in task_metrics(key, logs).values()]
    by_task = by_task if len(by_task) <= MAX_TASK_PANELS else []
    rows = len(keys) + (not metrics) + ceil(len(by_task) / 2)
    labels = [_label(name, 110) for name in arms]
    height = 3.5 * rows + 0.5 + sum(0.1 + len(label) / 100 for label in labels)
    figure = Figure(figsize=(11, height), layout="constrained")
    grid = figure.subplots(rows, 2, squeeze=False)
    for key, (by_step, by_time) in zip(keys, grid, strict=False):
        _curves(by_step, arms, forks, key, by_time=False)
        _curves(by_time, arms, forks, key, by_time=True)
    for axes, name in zip_longest(grid[len(keys) + (not metrics) :].flat, by_task):
        if name:
            _curves(axes, arms, forks, name, by_time=False)
        else:
            axes.remove()
    if not metrics:
        _curves(grid[1, 0], arms, forks, training, by_time=False)
        _phases(grid[1, 1], arms)
    columns = max(1, min(3, 110 // max(map(len, labels))))
    figure.legend(
        [Line2D([], [], **_style(index)) for index in range(len(arms))],
        labels,
        loc="outside upper center",
        ncols=columns,
    )
    _save(figure, path)


def plot_runs(runs: Sequence[Path], path: Path, metrics: Sequence[str] = ()) -> None:
    plot_arms(arms_of(runs), path, metrics)


@rc_context(STYLE)
def curves_as_svg(lines: Lines, keys: Sequence[str], forks: Sequence[int], parent: Lines) -> bytes:
    """Draws one run's metrics against its steps, a panel each, with a thin line for each task.

    The steps of its `forks` are marked, and `parent` is how the run that it left went on.
    """
    rows, tasks = ceil(len(keys) / 3), {key: task_metrics(key, [lines]) for key in keys}
    names = sorted(set().union(*tasks.values()))
    styles = {name: _style(index + 1) for index, name in enumerate(names if len(names) <= MAX_TASK_LINES else ())}
    legend: dict[str, dict[str, Any]] = {"all tasks" if styles else "this run": {"color": "C0"}}
    legend |= {_label(f"task {name}", 30): style for name, style in styles.items()}
    legend |= {"the run that it left": {"color": "0.6"}} if parent else {}
    height = 2.2 * rows + 0.25 * ceil(len(legend) / 4)
    figure = Figure(figsize=(11, height))
    figure.subplots_adjust(0.06, 0.44 / height, 0.99, (2.2 * rows - 0.31) / height, wspace=0.25, hspace=0.55)
    for index, key in enumerate(keys):
        axes = figure.add_subplot(rows, 3, index + 1, xlabel="step")
        _band(axes, [parent], key, by_time=False, color="0.6")
        for task in filter(styles.get, tasks[key]):
            _band(axes, [lines], tasks[key][task], by_time=False, width=0.7, **styles[task])
        _band(axes, [lines], key, by_time=False, color="C0")
        for step in forks:
            axes.axvline(step, color="0.3", linestyle=":", linewidth=0.8)
        axes.set_title(_label(key, 45), fontsize=10, loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if styles or parent:
        figure.legend([Line2D([], [], **style) for style in legend.values()], [*legend], loc="upper center", ncols=4)
    figure.savefig(svg := BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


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
        axes.barh(
            [_label(row["estimator"], 60) for row in rows], values, xerr=[values - lows, highs - values], color=colours
        )
        axes.set(xlabel=title, ylim=(len(rows) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=4)
    handles = [Patch(color="C0", label="unbiased for the block ELBO"), Patch(color="0.7", label="another quantity")]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, title="Bars are means, with 95% intervals")
    _save(figure, path)


def _label_points(axes: Axes, rows: Sequence[Mapping[str, Any]], x: str, y: str, **style: Any) -> None:
    """Points that nearly coincide share one label, since a sweep often has a flat stretch."""
    points = np.array([(row[x], row[y]) for row in rows], float)  # NaN for texts too short to have a perplexity
    places = points / np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    groups: dict[int, list[str]] = defaultdict(list)
    for index, row in enumerate(rows):
        near = (first for first in groups if np.abs(places[first] - places[index]).max() < 0.05)
        groups[next(near, index)].append(_label(row["value"], 40))
    for first, group in groups.items():
        axes.annotate(", ".join(group), tuple(points[first]), textcoords="offset points", fontsize=8, **style)


@rc_context(STYLE)
def plot_sweep(curves: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """Plots a curve for each model from its evaluation reports, one for each swept value."""
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    first = next(iter(curves.values()))[0]
    key = next((name for name in ("accuracy", "reward") if name in first), "perplexity")
    costs = {
        "passes": "forward passes a completion",
        "tokens_per_pass": "tokens per forward pass",
        "seconds": "seconds",
    }
    for axes, (cost, title) in zip(figure.subplots(1, len(costs), sharey=True), costs.items(), strict=True):
        for rows in curves.values():
            x, y = [row[cost] for row in rows], np.array([row[key] for row in rows], float)
            edges = np.array([[row.get(f"{key}_{side}") for row in rows] for side in ("low", "high")], float)
            errors = np.abs(edges - y)  # NaN, and so no bar, where there is no interval
            axes.errorbar(x, y, errors, marker="o", markersize=4, capsize=2, linewidth=1.2)
        # Labels come after all curves, since what counts as near depends on the final limits.
        for index, rows in enumerate(curves.values()):
            offset = (5, -10 if index % 2 else 4)  # a model's curve often meets its base's
            _label_points(axes, rows, cost, key, xytext=offset, color=f"C{index}")
        axes.set(xlabel=title)
    figure.axes[0].set(ylabel=key)
    figure.legend(
        cast(Any, figure.axes[0].containers),  # legends take containers, though their annotations do not say so
        [_label(name, 55) for name in curves],
        loc="outside upper center",
        ncols=4 if max(map(len, curves)) < 25 else 2,
        title=f"Points are values of {one_line(first['swept'])}, with 95% intervals",
    )
    _save(figure, path)
