"""Gathers what a step logs, as its line of metrics.jsonl and its lines of samples.jsonl."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any

from rl_dlm.distributed import ranks
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.layout import METRICS, SAMPLES


@dataclass
class StepLog:
    """Holds what has been logged since the last line was written."""

    folder: RunFolder
    line: dict[str, Any] = field(default_factory=dict)
    records: list[Mapping[str, Any]] = field(default_factory=list)
    unreported: list[dict[str, float]] = field(default_factory=list)
    """The metrics of the steps that callbacks have not heard of."""

    def report(self, log: Callable[[dict[str, float]], None]) -> None:
        """Passes on the means since the last report, as TRL does. The line keeps its own step's figures."""
        steps, self.unreported, line = self.unreported, [], dict(self.line)
        means = {name: fmean(step[name] for step in steps if name in step) for name in dict.fromkeys(chain(*steps))}
        log(steps[0] if len(steps) == 1 else means | {"learning_rate": steps[-1]["learning_rate"]})
        if len(steps) > 1:
            self.line = {name: value for name, value in self.line.items() if name not in means} | line

    def write(self, step: int) -> None:
        if self.line and ranks.rank() == 0:
            self.folder.append(METRICS, [{"step": step} | self.line])
            self.folder.append(SAMPLES, ({"step": step, **record} for record in self.records))
        self.line, self.records = {}, []
