"""Gathers what a step logs, as its line of metrics.jsonl and its lines of samples.jsonl."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_dlm.distributed import ranks
from rl_dlm.logs import json_line
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.health import Health
from rl_dlm.runs.layout import METRICS, SAMPLES
from rl_dlm.training.metrics.dashboards import Dashboard

STEPS_BETWEEN_TABLES = 50


@dataclass
class StepLog:
    """Holds what has been logged since the last line was written."""

    folder: RunFolder
    line: dict[str, Any] = field(default_factory=dict)
    records: list[Mapping[str, Any]] = field(default_factory=list)
    unreported: list[dict[str, float]] = field(default_factory=list)
    """The metrics of the steps that callbacks have not heard of."""
    dashboards: Sequence[Dashboard] = ()
    health: Health | None = None
    """It follows the lines on the first rank, once the folder is open."""
    _shown_at: int | None = None

    def begin(self) -> None:
        self.health, self._shown_at = Health(self.folder) if ranks.rank() == 0 else None, None

    def good_checkpoints(self, goes_on: bool) -> Collection[Path]:
        return self.health.good_checkpoints(goes_on) if self.health else ()

    def report(self, log: Callable[[dict[str, float]], None]) -> None:
        """Passes on the means since the last report, as TRL does. The line keeps its own step's figures."""
        steps, self.unreported, line = self.unreported, [], dict(self.line)
        means = {name: fmean(step[name] for step in steps if name in step) for name in dict.fromkeys(chain(*steps))}
        log(steps[0] if len(steps) == 1 else means | {"learning_rate": steps[-1]["learning_rate"]})
        if len(steps) > 1:
            self.line = {name: value for name, value in self.line.items() if name not in means} | line

    def write(self, step: int) -> None:
        if self.line and ranks.rank() == 0:
            self.folder.append(METRICS, [line := {"step": step} | self.line])
            self.folder.append(SAMPLES, ({"step": step, **record} for record in self.records))
            self._check_health(json.loads(json_line(line)))  # as a resume will read it
            self._show_samples(step)
        self.line, self.records = {}, []

    def _check_health(self, line: Mapping[str, Any]) -> None:
        if self.health:
            for alarm in self.health.add(line):
                ranks.warn(self.health.describe(alarm))

    def _show_samples(self, step: int) -> None:
        """Sends the dashboards each evaluation's samples, and now and then a batch's, since every table is a file."""
        is_due = self._shown_at is None or step >= self._shown_at + STEPS_BETWEEN_TABLES
        if self.records and (is_due or "eval/rows" in self.line):
            for dashboard in self.dashboards:
                dashboard.log_samples(step, self.records)
            self._shown_at = step
