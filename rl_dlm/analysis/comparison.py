"""Tabulates arms of runs: each metric's last value over seeds, and its paired difference from a baseline arm."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_dlm.analysis.runs import Arms, Lines, default_metrics, known_metric, read_metrics, series, stored_keys
from rl_dlm.errors import UserError
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def finished(arms: Arms) -> Arms:
    """Leaves out the runs that have not ended, with a warning. An arm that has no other stays, empty."""
    for run in (run for runs in arms.values() for run in runs if not RunFolder(run).is_finished):
        logger.warning("%s has not finished, and is left out.", run)
    return {label: [run for run in runs if RunFolder(run).is_finished] for label, runs in arms.items()}


def _warn_of_other_inputs(runs: Sequence[Path]) -> None:
    inputs = {run: found for run in runs if (found := RunFolder(run).read_inputs())}
    for kind, name in (("data", "rows"), ("files", "functions' files")):
        first_with = {json.dumps(found.get(kind)): run for run, found in reversed(inputs.items())}
        if len(first_with) > 1:
            logger.warning(
                "%s and %s count as seeds of one arm, but their %s differ.", *sorted(first_with.values())[:2], name
            )


def _by_seed(runs: Sequence[Path]) -> dict[int | None, Lines]:
    _warn_of_other_inputs(runs)
    logs: dict[int | None, Lines] = {}
    for run in runs:
        if (seed := stored_keys(run).get("training.seed")) in logs:
            logger.warning("%s repeats another run's recipe and seed, so it is no new evidence, and is left out.", run)
        else:
            logs[seed] = read_metrics(run)
    return logs


def _row(curves: dict[Any, dict[int, float]], baseline: dict[Any, dict[int, float]] | None) -> dict[str, Any]:
    if not curves:
        return {"seeds": 0}
    last = {seed: curve[max(curve)] for seed, curve in curves.items()}
    row: dict[str, Any] = {"seeds": len(curves), "step": fmean(map(max, curves.values()))}
    row["first"] = fmean(curve[min(curve)] for curve in curves.values())
    row |= mean_interval(list(last.values())).columns("last")
    if baseline and (paired := [seed for seed in last if seed in baseline]):
        differences = [last[seed] - baseline[seed][max(baseline[seed])] for seed in paired]
        row |= mean_interval(differences).columns("difference") | {"pairs": len(paired)}
    return row | {"by_seed": last}


def compare(arms: Arms, metrics: Sequence[str] = (), baseline: str | None = None) -> list[dict[str, Any]]:
    """Returns a row for each metric and arm. The baseline is by default the first arm, and runs pair up by seed."""
    logs = {label: _by_seed(runs) for label, runs in arms.items()}
    if not (everything := [lines for seeds in logs.values() for lines in seeds.values()]):
        raise UserError("No run has finished, so there is nothing to compare. `rl-dlm plot` draws unfinished ones.")
    baseline, rows = baseline or next(iter(arms)), []
    for key in [known_metric(name, everything) for name in metrics] or default_metrics(everything)[:1]:
        curves = {
            label: {seed: curve for seed, lines in seeds.items() if (curve := series(lines, key))}
            for label, seeds in logs.items()
        }
        for label, own in curves.items():
            row = _row(own, None if label == baseline else curves[baseline])
            rows.append({"metric": key, "arm": label, "baseline": label == baseline, **row})
    return rows
