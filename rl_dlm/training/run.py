"""What surrounds each step: callbacks, logs, evaluation and checkpoints."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from torch import Tensor
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler

from rl_dlm.errors import UserError
from rl_dlm.objectives.inputs import Loss
from rl_dlm.training import ranks
from rl_dlm.training.backend import Backend
from rl_dlm.training.batch import Batch
from rl_dlm.training.checkpoints import Checkpoints
from rl_dlm.training.evaluator import NO_VERDICTS, Evaluator
from rl_dlm.training.run_folder import METRICS, SAMPLES
from rl_dlm.training.usage import UsageMeter, usage_metrics


class Run:
    """Raises transformers' callback events for the loop, and does what their control flags ask for.

    A whole run is one epoch to them, since the data order needs no restart.
    """

    def __init__(
        self,
        backend: Backend,
        state: TrainerState,
        checkpoints: Checkpoints,
        evaluator: Evaluator,
        meter: UsageMeter,
        callbacks: Sequence[TrainerCallback],
    ) -> None:
        self._backend, self._checkpoints, self._evaluator = backend, checkpoints, evaluator
        self._folder, self._meter = checkpoints.folder, meter
        self.args, self.state, self.policy = backend.args, state, backend.policy
        self.control, self.is_in_train = TrainerControl(), False
        self._line: dict[str, Any] = {}  # this step's line of metrics.jsonl
        self._records: list[Mapping[str, Any]] = []
        self._unreported: list[dict[str, float]] = []  # the steps that callbacks have not heard of
        self._losses: list[float] = []
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(self._folder.path / "tensorboard")
        everyone = [DefaultFlowCallback, *get_reporting_integration_callbacks(self.args.report_to), *callbacks]
        self.callback_handler = CallbackHandler(everyone, self.policy.backbone, self.policy.tokenizer, None, None)
        checkpoints.best.callbacks = self.callback_handler.callbacks
        self.notify("on_init_end")

    def notify(self, event: str, *arguments: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *arguments)

    def begin(self) -> None:
        state, handler = self.state, self.callback_handler
        state.max_steps, state.num_train_epochs = self.args.max_steps, 1
        state.epoch = state.global_step / state.max_steps
        state.compute_steps(self.args, state.max_steps)
        handler.optimizer, handler.lr_scheduler = self._backend.optimizer, self._backend.scheduler
        self.control, self.is_in_train, self._losses = TrainerControl(), True, []
        self.notify("on_train_begin")
        is_first_evaluation = state.global_step == 0 and self._evaluator.examples
        if is_first_evaluation and (problem := self._checkpoints.best.problem_with(self.evaluate())):
            ranks.warn(f"{problem} If the next one lacks it too, the run will stop.")
        self.notify("on_epoch_begin")

    def begin_step(self) -> bool:
        """Returns whether there is another step to make."""
        self.write_line()
        stopped = self.control.should_training_stop or self.control.should_epoch_stop
        if stopped or self.state.global_step >= self.state.max_steps:
            return False
        self.notify("on_step_begin")
        self._meter.reset()
        return True

    def begin_update(self, batch: Batch) -> None:
        self._batch, self._update_started = batch, time.perf_counter()
        self._sums: dict[str, Tensor] = {}
        self._failure: str | None = None

    def end_micro_batch(self, micro_batch: Batch, loss: Loss) -> None:
        for name, value in {"loss": loss.total, **loss.metrics}.items():
            self._sums[name] = self._sums.get(name, 0) + value.detach().double()
        self._failure = self._failure or loss.failure
        if micro_batch.is_last:
            for failure in filter(None, ranks.gather(self._failure)):
                raise ranks.Halt(failure)
        elif micro_batch.ends_substep:
            self.notify("on_substep_end")

    def end_step(self, update: Mapping[str, float]) -> None:
        own = {name: total.item() for name, total in self._sums.items()}
        sums, usages = zip(*ranks.gather((own, self._meter.read())), strict=True)
        names = dict.fromkeys(name for each in sums for name in each)  # a user's loss is not called on an idle rank
        means = {name: sum(each.get(name, 0) for each in sums) / self._batch.normalizer for name in names}
        seconds = {"seconds/update": time.perf_counter() - self._update_started}
        metrics = {"loss": means["loss"], **update, **self._batch.metrics, **means, **seconds}
        metrics |= usage_metrics(usages, metrics)
        self._unreported.append(metrics)
        self._losses.append(means["loss"])
        self._line |= metrics
        self._records += self._batch.records
        self.state.global_step += 1
        self.state.epoch = self.state.global_step / self.state.max_steps
        self.notify("on_step_end")
        self._follow_control()

    def end(self, started: float) -> dict[str, float]:
        """Returns a summary of the steps since `started`, a time of `time.perf_counter`."""
        self.notify("on_epoch_end")
        self._follow_control()
        seconds, steps = time.perf_counter() - started, len(self._losses)
        summary = {
            "train_runtime": seconds,
            "train_samples_per_second": steps * self._backend.config.prompts_per_step / seconds,
            "train_steps_per_second": steps / seconds,
            "train_loss": sum(self._losses) / max(1, steps),
        }
        self.log(summary)
        self._line = {}  # the summary belongs to no step
        self.notify("on_train_end")
        self.write_line()
        return summary

    def _follow_control(self) -> None:
        if self.control.should_log and self._unreported:
            self._report_steps()
        if self.control.should_evaluate:
            is_best = self._checkpoints.best.update(self.evaluate())
            self.control.should_save |= is_best
        self.write_line()  # before the checkpoint, which records how long the logs are
        if self.control.should_save:
            self._checkpoints.save()
            self.notify("on_save")

    def _report_steps(self) -> None:
        """Logs the means since the last report, as TRL does. The line of metrics.jsonl keeps its step's own figures."""
        steps, self._unreported, line = self._unreported, [], dict(self._line)
        means = {name: fmean(s[name] for s in steps if name in s) for name in dict.fromkeys(chain(*steps))}
        self.log(steps[0] if len(steps) == 1 else means | {"learning_rate": steps[-1]["learning_rate"]})
        if len(steps) > 1:
            self._line = {name: value for name, value in self._line.items() if name not in means} | line

    def write_line(self) -> None:
        """Writes all that was logged in this step as one line of metrics.jsonl, and its samples."""
        if self._line and ranks.rank() == 0:
            step = {"step": self.state.global_step}
            self._folder.append(METRICS, [step | self._line])
            self._folder.append(SAMPLES, ({**step, **record} for record in self._records))
        self._line, self._records = {}, []

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Reports metrics to the callbacks and `report_to`. During training they join the step's line too.

        `start_time` is there for subclasses, which pass it on as they would to transformers' `Trainer`.
        """
        if self.is_in_train:
            self._line |= {re.sub("^eval_", "eval/", name): value for name, value in logs.items()}
        logs = {**logs, "epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        # The event clears this flag, which would cancel the step's own report if a callback logs first.
        should_log = self.control.should_log
        self.notify("on_log", logs)
        self.control.should_log = should_log

    def evaluate(self, ignore_keys: Sequence[str] | None = None) -> dict[str, float]:
        """Returns and logs the metrics on the held-out rows, but for `ignore_keys`. Call it on every rank."""
        if not self._evaluator.examples:
            raise UserError("There are no held-out rows to evaluate on. Pass an eval_dataset.")
        started = time.perf_counter()
        measured, records = self._evaluator()
        self._stop_at_accuracy(measured.get("accuracy"))
        metrics = {f"eval_{name}": value for name, value in measured.items() if name not in (ignore_keys or ())}
        metrics["eval_seconds"] = time.perf_counter() - started
        if self.is_in_train:
            self._records += records
        self.log(metrics)
        self.notify("on_evaluate", metrics)
        return metrics

    def _stop_at_accuracy(self, accuracy: float | None) -> None:
        if (target := self._evaluator.config.eval.stop_at_accuracy) is None:
            return
        if accuracy is None:
            raise UserError(NO_VERDICTS)  # such a reward is there, but gave none
        if self.state.global_step and accuracy >= target:
            self._checkpoints.ended_early = self.control.should_training_stop = self.control.should_save = True
