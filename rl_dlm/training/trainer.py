"""The base of both trainers: runs the loop in a run folder, and offers what programs expect of a trainer."""

import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from rl_dlm.errors import Interrupted, UserError
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.training import ranks
from rl_dlm.training.checkpoints import Checkpoints
from rl_dlm.training.collector import Collector
from rl_dlm.training.evaluator import Evaluator
from rl_dlm.training.guards import StopOnSignal
from rl_dlm.training.loop import run_loop
from rl_dlm.training.objective import Objective
from rl_dlm.training.preemption import countdown
from rl_dlm.training.progress import ProgressDisplay
from rl_dlm.training.run import Run
from rl_dlm.training.run_folder import FINAL, RunFolder, RunRecord
from rl_dlm.training.setup import Setup
from rl_dlm.user_functions import name_of


class DiffusionTrainer(Run):
    """A `Run` that also owns the loop's collector and objective, and the life of the run folder."""

    def __init__(
        self,
        setup: Setup,
        collector: Collector,
        objective: Objective,
        evaluator: Evaluator,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        config, backend = setup.backend.config, setup.backend
        self._collector, self._objective, self._worker = collector, objective, setup.worker
        self._signals = StopOnSignal()
        self._display = ProgressDisplay(config.eval_steps, evaluator.config.eval.stop_at_accuracy)
        self.model, self.processing_class = backend.policy.backbone, backend.policy.tokenizer
        self.accelerator = backend.accelerator
        self.stored_recipe: Mapping[str, Any] = {"training": config.model_dump(mode="json", fallback=name_of)}
        """What the run folder records, and a resume is checked against."""
        self._inputs, self._eval_rows = setup.inputs, list[Mapping[str, Any]]()
        checkpoints = Checkpoints(RunFolder(config.output_dir), backend, collector, setup.state, self.save_model)
        super().__init__(backend, setup.state, checkpoints, evaluator, setup.meter, [*callbacks, self._signals])
        if ranks.rank() == 0:
            self.add_callback(self._display)

    def __init_subclass__(cls) -> None:
        """Warns a subclass that overrides a hook of transformers' `Trainer`, since that would silently do nothing."""
        if cls.__module__.startswith("rl_dlm."):
            return
        from transformers import Trainer  # only here, since it imports datasets

        if hooks := vars(cls).keys() & set(dir(Trainer)) - set(dir(DiffusionTrainer)):
            ranks.warn(f"{cls.__name__} overrides {', '.join(sorted(hooks))}, which rl-dlm's loop never calls.")

    def train(self, resume_from_checkpoint: bool | None = False, *, overwrite: bool = False) -> TrainOutput | None:
        """Runs to the end and writes `final/`. A resume continues from the output folder's newest checkpoint.

        Returns None if that checkpoint had already reached the end.
        """
        if not isinstance(resume_from_checkpoint, bool | None):
            raise UserError(
                "resume_from_checkpoint is True or False. To start from a checkpoint, pass it as the model."
            )
        self._checkpoints.best.check_callbacks()
        record, flags = (
            RunRecord(self.stored_recipe, self._inputs, self._eval_rows),
            (bool(resume_from_checkpoint), overwrite),
        )
        try:
            for change in ranks.on_first(lambda: self._folder.check(record.recipe, *flags)):
                ranks.warn(f"Resuming with {change}")
            self._backend.prepare()
            checkpoint = ranks.on_first(lambda: self._folder.open(record, *flags))
            self.state.global_step, self.state.log_history = 0, []
            self._checkpoints.best.reset()
            self._checkpoints.ended_early, self._checkpoints.unevaluated = False, None
            # Ranks that share a vLLM server talk to each other while they sample.
            countdown.may_interrupt = ranks.world_size() == 1 or not self._uses_vllm()
            with self._signals.listening():
                result = self._run() if checkpoint is None or self._checkpoints.resume(checkpoint) else None
                if self._signals.agreed:
                    message = f"Stopped after step {self.state.global_step}, and saved. Continue with --resume."
                    raise Interrupted(message, self._signals.agreed)
                self._checkpoints.save_final()
            return result
        finally:
            self.is_in_train = False
            self.policy.eval()
            self._display.close()
            self._collector.close()
            self._folder.close()
            if self._worker:
                self._worker.grader.close()

    def _uses_vllm(self) -> bool:
        config = self._evaluator.config
        return "vllm" in (config.sampling.engine, config.eval.sampling_over(config.sampling).engine)

    def _run(self) -> TrainOutput:
        """Runs the loop. A failure that leaves the weights intact is saved before it is raised."""
        started = time.perf_counter()
        try:
            self.begin()
            self._finish_evaluation()
            run_loop(self._collector, self._objective, self._backend, self)
            summary = self.end(started)
        except ranks.Halt as halt:
            checkpoint = self._save_last_whole_step()
            if isinstance(halt, ranks.Preempted):
                saved = f"and saved {checkpoint}. Continue with --resume" if checkpoint else "before any update"
                raise Interrupted(f"Stopped in the middle of a step, {saved}.", signal.SIGTERM) from None
            saved = f"\nSaved {checkpoint}. Mend the cause, then continue with --resume." if checkpoint else ""
            raise UserError(f"{halt}{saved}") from None
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    def begin_step(self) -> bool:
        self._checkpoints.mark()
        return super().begin_step()

    def evaluate(self, ignore_keys: Sequence[str] | None = None) -> dict[str, float]:
        """Returns and logs the metrics on the held-out rows, but for `ignore_keys`. Call it on every rank."""
        if self.control.should_evaluate:
            self._checkpoints.mark()
        return super().evaluate(ignore_keys)

    def _save_last_whole_step(self) -> Path | None:
        """Saves the run as it was before the step or the evaluation that was cut short."""
        if not self.state.global_step:
            return None
        self._checkpoints.rewind()
        if self.control.should_evaluate:
            self._checkpoints.unevaluated = {"line": self._line, "records": self._records}
        else:
            self.write_line()
        checkpoint = self._checkpoints.save()
        self.write_line()
        return checkpoint

    def _finish_evaluation(self) -> None:
        """Runs the evaluation that a resumed run was stopped in, and writes its step's line."""
        if unevaluated := self._checkpoints.unevaluated:
            self._checkpoints.unevaluated = None
            self._line, self._records = unevaluated["line"], unevaluated["records"]
            self.control.should_evaluate = True
            self._follow_control()

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes a folder that `load_model` reads; by default `final/`. Call it on every rank."""
        tensors = self._backend.state_dict()
        if ranks.rank() == 0:
            if not all(tensors[name].isfinite().all() for name, p in self.model.named_parameters() if p.requires_grad):
                raise UserError("The weights have overflowed, and are not saved. Lower training.learning_rate.")
            folder = Path(output_dir or self._folder.path / FINAL)
            is_staged = folder.parent == self._folder.staging
            save_model(self.policy, folder, tensors, self._folder.path / folder.name if is_staged else None)

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_local_process_zero(self) -> bool:
        return self.state.is_local_process_zero

    def is_world_process_zero(self) -> bool:
        return self.state.is_world_process_zero

    @property
    def optimizer(self) -> Any:
        """None until `train` makes it, as is `lr_scheduler`. One that is assigned before then is used in its place."""
        return self._backend.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._backend.optimizer = optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._backend.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._backend.scheduler = scheduler
