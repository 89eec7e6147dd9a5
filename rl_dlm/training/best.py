"""Tracks a run's best evaluation, and carries it and the patience of early stopping across a resume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState, TrainingArguments

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError, suggest
from rl_dlm.runs.folder import RunFolder


@dataclass
class BestCheckpoint:
    """Keeps the `best_` fields of the trainer's state, which `EarlyStoppingCallback` reads."""

    args: TrainingArguments
    state: TrainerState
    folder: RunFolder
    callbacks: Sequence[TrainerCallback] = ()

    @property
    def metric(self) -> str | None:
        name = self.args.metric_for_best_model
        return name and "eval_" + name.removeprefix("eval_")

    @property
    def path(self) -> Path | None:
        return Path(self.state.best_model_checkpoint) if self.state.best_model_checkpoint else None

    @property
    def out_of_patience(self) -> bool:
        return any(
            each.early_stopping_patience_counter >= max(1, each.early_stopping_patience) for each in self._stoppers
        )

    @property
    def _stoppers(self) -> list[EarlyStoppingCallback]:
        return [callback for callback in self.callbacks if isinstance(callback, EarlyStoppingCallback)]

    def check_callbacks(self) -> None:
        if self._stoppers and (self.metric is None or self.args.eval_strategy == "no"):
            raise UserError(
                "EarlyStoppingCallback needs an eval_dataset, and a metric_for_best_model such as 'reward'."
            )

    def problem_with(self, metrics: Mapping[str, float]) -> str | None:
        if self.metric is None or self.metric in metrics:
            return None
        name, known = self.metric.removeprefix("eval_"), (key.removeprefix("eval_") for key in metrics)
        return f"training.metric_for_best_model: the evaluation has no {name!r}.{suggest(name, known)}"

    def update(self, metrics: Mapping[str, float]) -> bool:
        """Takes this step's evaluation. Returns whether the step must be saved, as the new best. Ties keep the old."""
        if problem := self.problem_with(metrics):
            raise ranks.Halt(problem)
        if self.metric is None or isnan(value := metrics[self.metric]):
            return False
        sign, best = 1 if self.args.greater_is_better else -1, self.state.best_metric
        if best is not None and sign * value <= sign * best:
            return False
        self._set(value, self.state.global_step, saved=self.args.save_strategy != "no")
        return self.path is not None

    def reset(self) -> None:
        self._set(None, None, saved=False)

    def _set(self, value: float | None, step: int | None, saved: bool) -> None:
        self.state.best_metric, self.state.best_global_step = value, step
        self.state.best_model_checkpoint = str(self.folder.checkpoint(step)) if saved and step else None

    def progress(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold besides the trainer's state."""
        return {
            "best_by": [self.metric, self.args.greater_is_better],
            "patience_used": [each.early_stopping_patience_counter for each in self._stoppers],
        }

    def restore(self, stored: TrainerState, progress: Mapping[str, Any], run: RunFolder) -> None:
        """Continues from a checkpoint of `run`, unless that ranked evaluations by another metric."""
        best_by, step = self.progress()["best_by"], stored.best_global_step
        if progress.get("best_by", best_by) != best_by or step is None:
            return
        saved = ranks.on_first_rank(run.checkpoint(step).exists)
        if not saved and self.args.save_strategy != "no":
            ranks.warn(f"The best step so far, {step}, has no checkpoint. The next one to beat it will be kept.")
        self._set(stored.best_metric, step, saved)
        for stopper, used in zip(self._stoppers, progress.get("patience_used", ()), strict=False):
            stopper.early_stopping_patience_counter = used
