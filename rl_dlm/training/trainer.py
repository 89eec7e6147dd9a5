"""The training loop, and what surrounds each step: callbacks, logs, evaluation and checkpoints."""

import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from rl_dlm.distributed import ranks
from rl_dlm.distributed.preemption import countdown
from rl_dlm.errors import RESUME, Interrupted, UserError
from rl_dlm.models.checkpoints.save import load_weights, save_model
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.forks import Fork
from rl_dlm.runs.guard import RunRecord, Start, require_replaceable
from rl_dlm.runs.layout import FINAL
from rl_dlm.training.algorithm import Algorithm
from rl_dlm.training.best import BestCheckpoint
from rl_dlm.training.checkpoints import Checkpoints
from rl_dlm.training.evaluator import held_out_metrics
from rl_dlm.training.metrics.dashboards import Dashboard, reporting_callbacks
from rl_dlm.training.metrics.log import StepLog
from rl_dlm.training.metrics.progress import ProgressDisplay
from rl_dlm.training.metrics.usage import usage_metrics
from rl_dlm.training.record import check_start, with_prompts
from rl_dlm.training.setup import NO_VERDICTS
from rl_dlm.training.stopping import StopOnSignal


class Trainer:
    """Runs an algorithm's steps in a run folder.

    It raises transformers' callback events, and does what their control flags ask for. A whole run is one epoch to
    them, since the data order needs no restart.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        record: RunRecord,
        callbacks: Sequence[TrainerCallback] = (),
        folder: RunFolder | None = None,
    ) -> None:
        setup, config = algorithm.setup, algorithm.recipe.training
        self._algorithm, self._record, self._backend = algorithm, with_prompts(record, setup), setup.backend
        self.args, self.state, self.policy = setup.args, setup.state, setup.backend.policy
        self.control, self.is_in_train = TrainerControl(), False
        self._folder = folder or RunFolder(config.output_dir)
        self._is_trained = False
        """Whether the weights are no longer those that the run starts from."""
        reporters = reporting_callbacks(config.report_to, self._folder)
        self._log = StepLog(self._folder, dashboards=[each for each in reporters if isinstance(each, Dashboard)])
        self._signals = StopOnSignal()
        self._display = ProgressDisplay(config.eval_steps, algorithm.recipe.eval.stop_at_accuracy)

        callbacks = [DefaultFlowCallback, *reporters, *callbacks]
        callbacks += [self._signals, self._display] if ranks.rank() == 0 else [self._signals]
        self.callback_handler = CallbackHandler(callbacks, self.policy.backbone, self.policy.tokenizer, None, None)
        self._best = BestCheckpoint(self.args, self.state, self._folder, self.callback_handler.callbacks)
        self._checkpoints = Checkpoints(
            self._folder,
            self._backend,
            self._best,
            self.state,
            self.save_model,
            record.inputs["data"]["train"],
            self._log.good_checkpoints,
        )
        self._notify("on_init_end")

    def train(self, resume_from_checkpoint: bool | None = False, *, overwrite: bool = False) -> TrainOutput | None:
        """Trains to the end and writes `final/`. A resume continues from the output folder's newest checkpoint.

        Returns None if that checkpoint had already reached the end.
        """
        resume = bool(resume_from_checkpoint)
        self._best.check_callbacks()
        try:
            changes, fork = ranks.on_first_rank(lambda: self._check(resume, overwrite))
            for change in changes:
                ranks.warn(f"Resuming with {change}")
            self._backend.prepare()
            if resume and ranks.on_first_rank(lambda: self._folder.outlives_checkpoints):  # and so it is finished
                self._is_trained = True
                load_weights(self.policy, self._folder.path / FINAL)
                return None
            checkpoint = self._open(overwrite, fork)
            # Ranks that share a server talk to each other while they sample.
            shares_server = any(sampling.section.is_remote for sampling in self._algorithm.recipe.samplings)
            countdown.may_interrupt = ranks.world_size() == 1 or not shares_server
            with self._signals.listening():
                if fork:
                    has_work = self._checkpoints.fork(self._algorithm, fork)
                else:
                    has_work = checkpoint is None or self._checkpoints.resume(self._algorithm, checkpoint)
                result = self._loop_or_save() if has_work else None
                if self._signals.agreed:
                    message = f"Stopped after step {self.state.global_step}, and saved. Continue with {RESUME}."
                    raise Interrupted(message, self._signals.agreed)
                self._checkpoints.save_final()
            return result
        finally:
            self.is_in_train = False
            self.policy.eval()
            self._display.close()
            self._algorithm.close()
            self._folder.close()
            if worker := self._algorithm.setup.worker:
                worker.grader.close()

    def _check(self, resume: bool, overwrite: bool) -> Start:
        start = check_start(self._folder, self._record, resume, overwrite)
        loads_weights = start.fork or (resume and (self._folder.checkpoints() or self._folder.is_finished))
        if self._is_trained and not loads_weights:
            raise UserError(
                "This trainer has changed its weights, so it cannot start at step 0. Make a new one, and load the "
                "model again."
            )
        return start

    def _open(self, overwrite: bool, fork: Fork | None) -> Path | None:
        """Takes the folder and goes back to step 0. Returns the checkpoint to go on from, if there is one."""
        recipe, inputs, eval_rows, *_ = self._record
        checkpoint = ranks.on_first_rank(
            lambda: self._folder.open(recipe, inputs, eval_rows, overwrite, fork.lineage if fork else ())
        )
        self._is_trained = checkpoint is not None
        self.state.global_step, self.state.log_history = 0, []
        self._algorithm.order.restore({})
        self._log.begin()
        self._best.reset()
        self._checkpoints.ended_early, self._checkpoints.unevaluated = False, None
        return checkpoint

    def _loop(self) -> TrainOutput:
        started, state, meter, losses = time.perf_counter(), self.state, self._algorithm.setup.meter, []
        self._begin()
        while self._has_next_step():
            self._notify("on_step_begin")
            meter.reset()
            metrics, records = self._algorithm.step(state.global_step, self._notify)
            metrics |= usage_metrics(ranks.gather(meter.read()), metrics)
            self._log.line |= metrics
            self._log.records += records
            self._log.unreported.append(metrics)
            losses.append(metrics["loss"])
            state.global_step += 1
            state.epoch = state.global_step / state.max_steps
            self._notify("on_step_end")
            self._follow_control()
        return self._end(time.perf_counter() - started, losses)

    def _loop_or_save(self) -> TrainOutput:
        """Runs the loop. A failure that leaves the weights intact is saved before it is raised."""
        try:
            return self._loop()
        except ranks.Halt as halt:
            checkpoint = self._save_last_whole_step()
            if isinstance(halt, ranks.Preempted):
                saved = f"and saved {checkpoint}. Continue with {RESUME}" if checkpoint else "before any update"
                raise Interrupted(f"Stopped in the middle of a step, {saved}.", signal.SIGTERM) from None
            saved = f" Saved {checkpoint}. Mend the cause, then continue with {RESUME}." if checkpoint else ""
            raise UserError(f"{str(halt).removesuffix('.')}.{saved}") from None

    def _notify(self, event: str, *arguments: Any) -> None:
        self._is_trained |= event == "on_pre_optimizer_step"
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *arguments)

    def _begin(self) -> None:
        state, handler = self.state, self.callback_handler
        state.max_steps, state.num_train_epochs = self._backend.config.max_steps, 1
        state.epoch = state.global_step / state.max_steps
        state.compute_steps(self.args, state.max_steps)
        handler.optimizer, handler.lr_scheduler = self._backend.optimizer, self._backend.scheduler
        self.control, self.is_in_train = TrainerControl(), True
        self._notify("on_train_begin")
        is_first_evaluation = state.global_step == 0 and self._algorithm.setup.held_out
        if is_first_evaluation and (problem := self._best.problem_with(self.evaluate())):
            ranks.warn(f"{problem} If the next one lacks it too, the run will stop.")
        self._notify("on_epoch_begin")
        if unevaluated := self._checkpoints.unevaluated:  # the run was stopped in this step's evaluation
            self._checkpoints.unevaluated, self.control.should_evaluate = None, True
            self._log.line, self._log.records = unevaluated["line"], unevaluated["records"]
            self._follow_control()

    def _has_next_step(self) -> bool:
        self._checkpoints.mark(self._algorithm.order)
        self._log.write(self.state.global_step)
        stopped = self.control.should_training_stop or self.control.should_epoch_stop
        return not stopped and self.state.global_step < self.state.max_steps

    def _end(self, seconds: float, losses: Sequence[float]) -> TrainOutput:
        self._notify("on_epoch_end")
        self._follow_control()
        if self.state.global_step and self.args.save_strategy != "no":
            self._checkpoints.save(self._algorithm)  # after a callback's stop too, or no resume could follow `final`
        summary = {
            "train_runtime": seconds,
            "train_samples_per_second": len(losses) * self._backend.config.prompts_per_step / seconds,
            "train_steps_per_second": len(losses) / seconds,
            "train_loss": sum(losses) / max(1, len(losses)),
        }
        self.log(summary)
        self._log.line = {}  # the summary belongs to no step
        self._notify("on_train_end")
        self._log.write(self.state.global_step)
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    def _follow_control(self) -> None:
        if self.control.should_log and self._log.unreported:
            self._log.report(self.log)
        if self.control.should_evaluate:
            is_best = self._best.update(self.evaluate())
            self.control.should_save |= is_best
        self._log.write(self.state.global_step)  # before the checkpoint, which records how long the logs are
        if self.control.should_save:
            self._checkpoints.save(self._algorithm)
            self._notify("on_save")
        else:
            self._checkpoints.rotate()

    def _save_last_whole_step(self) -> Path | None:
        """Saves the run as it was before the step or the evaluation that was cut short."""
        if not self.state.global_step:
            return None
        self._checkpoints.rewind(self._algorithm.order)
        if self.control.should_evaluate:
            self._checkpoints.unevaluated = {"line": self._log.line, "records": self._log.records}
        else:
            self._log.write(self.state.global_step)
        checkpoint = self._checkpoints.save(self._algorithm)
        self._log.write(self.state.global_step)
        return checkpoint

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Reports metrics to the callbacks and `report_to`. During training they join the step's line too.

        `start_time` is there for subclasses, which pass it on as they would to transformers' `Trainer`.
        """
        if self.is_in_train:
            self._log.line |= {re.sub("^eval_", "eval/", name): value for name, value in logs.items()}
        logs = {**logs, "epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        # The event clears this flag, which would cancel the step's own report if a callback logs first.
        should_log = self.control.should_log
        self._notify("on_log", logs)
        self.control.should_log = should_log

    def evaluate(self, ignore_keys: Sequence[str] | None = None) -> dict[str, float]:
        """Returns and logs the metrics on the held-out rows, but for `ignore_keys`. Call it on every rank."""
        if not self._algorithm.setup.held_out:
            raise UserError("There are no held-out rows to evaluate on. Pass an eval_dataset.")
        if self.control.should_evaluate:
            self._checkpoints.mark(self._algorithm.order)
        started = time.perf_counter()
        measured, records = held_out_metrics(self._algorithm)
        if (target := self._algorithm.recipe.eval.stop_at_accuracy) is not None:
            if "accuracy" not in measured:  # such a reward is there, but gave none
                raise UserError(NO_VERDICTS.format("eval.stop_at_accuracy"))
            if self.state.global_step and measured["accuracy"] >= target:
                self._checkpoints.ended_early = self.control.should_training_stop = self.control.should_save = True
        metrics = {f"eval_{name}": value for name, value in measured.items() if name not in (ignore_keys or ())}
        metrics["eval_seconds"] = time.perf_counter() - started
        if self.is_in_train:
            self._log.records += records
        self.log(metrics)
        self._notify("on_evaluate", metrics)
        return metrics

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes a folder that `load_model` reads; by default `final/`. Call it on every rank."""
        folder = Path(output_dir or self._folder.path / FINAL).absolute()
        if not (is_staged := folder.parent == self._folder.staging):
            ranks.on_first_rank(
                lambda: require_replaceable(folder, self._folder, self._record, self._is_trained or self.is_in_train)
            )
        if self.is_in_train and folder == self._folder.path / FINAL:
            ranks.on_first_rank(self._folder.mark_unfinished)
        tensors = self._backend.state_dict()
        if ranks.rank() == 0:
            trained = (name for name, parameter in self.policy.backbone.named_parameters() if parameter.requires_grad)
            if not all(tensors[name].isfinite().all() for name in trained):
                raise UserError("The weights have overflowed, and are not saved. Lower training.learning_rate.")
            save_model(self.policy, folder, tensors, self._folder.path / folder.name if is_staged else None)
