"""Shows a run's progress on standard error."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from transformers import TrainerCallback

SHOWN = ("reward", "accuracy", "loss", "kl", "teacher_divergence", "preference_accuracy")
SECONDS_BETWEEN_LINES = 10


def _figures(logs: Mapping[str, float], prefix: str = "") -> str:
    return "  ".join(f"{name} {logs[prefix + name]:.3g}" for name in SHOWN if prefix + name in logs)


def seconds_left(step_seconds: float, eval_seconds: float, step: int, max_steps: int, eval_steps: int | None) -> float:
    """Estimates the time of the steps to come, at the mean pace so far, and of the evaluations among them."""
    periodic = (max_steps - 1) // eval_steps - step // eval_steps if eval_steps and step < max_steps else 0
    return step_seconds * (max_steps - step) + eval_seconds * (periodic + (step < max_steps))


class ProgressDisplay(TrainerCallback):
    """Draws a bar in a terminal, and prints an occasional line elsewhere."""

    def __init__(self, eval_steps: int | None, stop_at_accuracy: float | None) -> None:
        self.eval_steps, self.stop_at_accuracy = eval_steps, stop_at_accuracy
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (SpinnerColumn() if stop_at_accuracy else BarColumn(bar_width=20), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=self.console, disable=not self.console.is_terminal, redirect_stdout=False)
        self.task = self.bar.add_task("starting")

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.first_step, self.started, self.last_line = state.global_step, time.monotonic(), 0.0
        self.eval_seconds = self.all_eval_seconds = 0.0
        self.bar.update(self.task, total=state.max_steps, completed=state.global_step)
        self.bar.start()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, float], **_: Any) -> None:
        step, now = state.global_step, time.monotonic()
        if "eval_seconds" in logs:
            self.console.print(f"step {step}, held out:  {_figures(logs, 'eval_')}")
            if hasattr(self, "started"):
                self.eval_seconds = logs["eval_seconds"]
                self.all_eval_seconds += self.eval_seconds
        elif "loss" in logs:
            pace = (now - self.started - self.all_eval_seconds) / (step - self.first_step)
            left = seconds_left(pace, self.eval_seconds, step, state.max_steps, self.eval_steps)
            line = f"step {step}/{state.max_steps}  {timedelta(seconds=round(left))} left  {_figures(logs)}"
            if self.stop_at_accuracy:  # nothing tells when it will get there
                line = f"step {step}, until held-out accuracy reaches {self.stop_at_accuracy:g}  {_figures(logs)}"
            self.bar.update(self.task, completed=step, description=line)
            if self.bar.disable and now - self.last_line > SECONDS_BETWEEN_LINES:
                self.console.print(line)
                self.last_line = now

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
