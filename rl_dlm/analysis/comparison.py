"""Tabulates arms of runs: each metric's last value over seeds, and its paired difference from a baseline arm."""

import logging
import re
from collections.abc import Sequence
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_dlm.analysis.runs import (
    Arms,
    Lines,
    by_inputs,
    default_metrics,
    known_metric,
    read_metrics,
    series,
    stored_keys,
    task_metrics,
)
from rl_dlm.errors import UserError
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_SHARE = re.compile(r"(accuracy|_share)$")


def finished(arms: Arms) -> Arms:
    """Leaves out the runs that have not ended, with a warning. An arm that has no other stays, empty."""
    for run in (run for runs in arms.values() for run in runs if not RunFolder(run).is_finished):
        logger.warning("%s has not finished, and is left out.", run)
    return {label: [run for run in runs if RunFolder(run).is_finished] for label, runs in arms.items()}


def _by_seed(runs: Sequence[Path]) -> dict[int | None, Lines]:
    logs: dict[int | None, Lines] = {}
    for run in runs:
        if (seed := stored_keys(run).get("training.seed")) in logs:
            logger.warning("%s repeats another run's recipe and seed, so it is no new evidence, and is left out.", run)
        else:
            logs[seed] = read_metrics(run)
    return logs


def _row(
    curves: dict[Any, dict[int, float]], baseline: dict[Any, dict[int, float]] | None, is_share: bool
) -> dict[str, Any]:
    if not curves:
        return {"seeds": 0}
    last = {seed: curve[max(curve)] for seed, curve in curves.items()}
    row: dict[str, Any] = {"seeds": len(curves), "step": fmean(map(max, curves.values()))}
    row["first"] = fmean(curve[min(curve)] for curve in curves.values())
    row |= mean_interval(list(last.values()), (0, 1) if is_share else (-inf, inf)).columns("last")
    if baseline and (paired := [seed for seed in last if seed in baseline]):
        differences = [last[seed] - baseline[seed][max(baseline[seed])] for seed in paired]
        row |= mean_interval(differences, (-1, 1) if is_share else (-inf, inf)).columns("difference") | {
            "pairs": len(paired)
        }
    return row | {"by_seed": last}


def compare(arms: Arms, metrics: Sequence[str] = (), baseline: str | None = None) -> list[dict[str, Any]]:
    """Returns a row for each metric and arm, and then for each task's part of that metric.

    The baseline is by default the first arm, and runs pair up by seed.
    """
    arms = by_inputs(arms)
    logs = {label: _by_seed(runs) for label, runs in arms.items()}
    if not (everything := [lines for seeds in logs.values() for lines in seeds.values()]):
        raise UserError("No run has finished, so there is nothing to compare. `rl-dlm plot` draws unfinished ones.")
    baseline, rows = baseline or next(iter(arms)), []
    keys = [known_metric(name, everything) for name in metrics] or default_metrics(everything)[:1]
    for key in dict.fromkeys(each for whole in keys for each in (whole, *task_metrics(whole, everything).values())):
        curves = {
            label: {seed: curve for seed, lines in seeds.items() if (curve := series(lines, key))}
            for label, seeds in logs.items()
        }
        # A user's reward may have such a name and another range.
        values = (value for lines in everything for value in series(lines, key).values())
        is_share = bool(_SHARE.search(key)) and all(0 <= value <= 1 for value in values)
        for label, own in curves.items():
            row = _row(own, None if label == baseline else curves[baseline], is_share)
            rows.append({"metric": key, "arm": label, "baseline": label == baseline, **row})
    return rows
