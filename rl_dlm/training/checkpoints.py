"""Saves a run's checkpoints and its final model, each whole or not at all, and resumes from a checkpoint."""

import json
import random
import shutil
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState
from transformers.trainer_pt_utils import safe_globals

from rl_dlm.distributed import ranks
from rl_dlm.errors import RESUME, UserError
from rl_dlm.logs import json_line
from rl_dlm.models.checkpoints.save import load_weights
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.forks import Fork, changes_batches, changes_evaluation
from rl_dlm.runs.integrity import read_progress, require_unchanged
from rl_dlm.runs.layout import FINAL
from rl_dlm.training.algorithm import Algorithm
from rl_dlm.training.backends.base import Backend
from rl_dlm.training.best import BestCheckpoint
from rl_dlm.training.data_order import DataOrder

TRAINER_STATE, DATA_ORDER = "trainer_state.json", "data_order.json"


def _generators_file(checkpoint: Path) -> Path:
    return checkpoint / (f"rng_state_{ranks.rank()}.pth" if ranks.world_size() > 1 else "rng_state.pth")


def _generator_states(device: torch.device) -> dict[str, Any]:
    """Returns the states of the global random generators, from which dropout and users' rewards draw."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}  # noqa: NPY002
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])  # noqa: NPY002
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and (own := states.get(device.type)) is not None:
        # Format 1 has a list, with every GPU's state, if the run had several processes.
        own = own[device.index % len(own)] if isinstance(own, list) else own
        torch.get_device_module(device).set_rng_state(own, device)


def _follow_schedule(schedule: Any) -> None:
    """Replaces the stored learning rates by the schedule's, which is another one if the run has been extended."""
    if isinstance(schedule, LambdaLR):
        for group, peak, factor in zip(
            schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
        ):
            group["lr"] = peak * factor(schedule.last_epoch)


@dataclass
class Checkpoints:
    """Saves and restores a run. Its methods are called on every rank."""

    folder: RunFolder
    backend: Backend
    best: BestCheckpoint
    state: TrainerState
    save_model: Callable[[Path], None]
    rows: str
    """The fingerprint of the training rows."""
    good: Callable[[bool], Collection[Path]]
    """Lists the checkpoints that the health line has named, and if the run goes on, those that it may yet name."""
    ended_early: bool = False
    """Whether the run reached eval.stop_at_accuracy, so that a resume has nothing left to do."""
    unevaluated: dict[str, Any] | None = None
    """What the step had logged, if the run stopped before its evaluation was over. A resume evaluates it again."""
    _mark: tuple[int, dict[str, Any], dict[str, Any]] | None = None

    def mark(self, order: DataOrder) -> None:
        """Notes that a step or an evaluation begins. If it is left unfinished, a resume repeats it from here."""
        self._mark = self.state.global_step, _generator_states(self.backend.policy.device), order.state()

    def rewind(self, order: DataOrder) -> None:
        """Takes back what the unfinished work has drawn from the global generators and from the rows."""
        if self._mark and self._mark[0] == self.state.global_step:
            _set_generators(self._mark[1], self.backend.policy.device)
            order.restore(self._mark[2])

    def save_final(self) -> None:
        if self.backend.config.load_best_model_at_end:
            if self.best.path:
                ranks.on_first_rank(partial(require_unchanged, self.best.path))
                load_weights(self.backend.policy, self.best.path)
            else:
                ranks.warn("There is no best checkpoint to load, so the final weights are the last step's.")
        self._save_whole(FINAL, self.save_model)

    def save(self, algorithm: Algorithm) -> Path:
        """Saves the current step, unless that is already done, and returns its checkpoint."""
        checkpoint = self.folder.checkpoint(self.state.global_step)
        if not ranks.on_first_rank(checkpoint.exists):
            self._save_whole(checkpoint.name, partial(self._write, algorithm))
        ranks.on_first_rank(lambda: self.folder.link_best(self.best.path))
        return checkpoint

    def _write(self, algorithm: Algorithm, checkpoint: Path) -> None:
        step = self.state.global_step
        self.save_model(checkpoint)
        self.backend.save(checkpoint)
        algorithm.save(checkpoint, step)
        torch.save(_generator_states(self.backend.policy.device), _generators_file(checkpoint))
        ranks.barrier()  # the checksums are of every rank's files
        if ranks.rank() == 0:
            self.state.save_to_json(checkpoint / TRAINER_STATE)
            (checkpoint / DATA_ORDER).write_text(json.dumps({"rows": self.rows} | algorithm.order.state()))
            progress = {"processes": ranks.world_size(), "step": step, "ended_early": self.ended_early}
            progress |= self.best.progress()
            if self.unevaluated:
                progress["unevaluated"] = json.loads(json_line(self.unevaluated))
            self.folder.write_progress(checkpoint, **progress)

    def rotate(self, goes_on: bool = True) -> None:
        """Deletes the checkpoints that are past the limit, and that no rescue could need."""
        if (limit := self.backend.config.save_total_limit) and ranks.rank() == 0:
            self.folder.rotate(limit, self.best.path, self.good(goes_on))

    def _save_whole(self, name: str, write: Callable[[Path], object]) -> None:
        staged = self.folder.staging / name
        try:
            staged.mkdir(parents=True, exist_ok=True)
            write(staged)
            ranks.barrier()
            ranks.on_first_rank(lambda: self.folder.publish(name, self.best.path))
            self.rotate(goes_on=name != FINAL)
        except Exception as error:  # torch, safetensors and DeepSpeed each report a full disk in their own way
            shutil.rmtree(self.folder.staging, ignore_errors=True)
            raise UserError(
                f"Could not save {self.folder.path / name}: {' '.join(str(error).split())}. "
                f"Earlier checkpoints are whole. If the disk is full, free some space, then continue with {RESUME}."
            ) from error

    def fork(self, algorithm: Algorithm, fork: Fork) -> bool:
        """Restores another run's checkpoint under this run's settings, and returns whether there is any work left.

        It saves at once, and copies the best checkpoint, so that the other run may then be moved or deleted.
        """
        has_work = self.resume(algorithm, fork.checkpoint, fork)
        saves = has_work and self.best.args.save_strategy != "no"
        best, own = self.best.path, self.folder.checkpoint(self.state.global_step)
        if best and not (saves and best == own) and not ranks.on_first_rank(best.exists):
            copy = partial(shutil.copytree, fork.parent.path / best.name, dirs_exist_ok=True)
            self._save_whole(best.name, lambda staged: copy(staged) if ranks.rank() == 0 else None)
        if saves:
            self.save(algorithm)
        if not has_work:
            ranks.warn(f"The run had stopped early at {fork.checkpoint}, so this one makes no step either.")
        return has_work

    def _restore_order(self, order: DataOrder, checkpoint: Path, fork: Fork | None) -> None:
        """Continues the order of the rows. Other rows, or another kind of batch, end the batches that are stored."""
        state = json.loads(file.read_bytes()) if (file := checkpoint / DATA_ORDER).exists() else {}
        order.restore(state)
        same_rows = state.get("rows", self.rows) == self.rows
        if fork and changes_batches(fork.changes):
            same_rows &= fork.changes.keys().isdisjoint(("data.max_prompt_tokens", "data.task_column"))
            prompts = fork.before("training.prompts_per_step", order.config.prompts_per_step)
            updates = fork.before("objective.updates_per_batch", order.updates_per_batch)
            order.restart(self.state.global_step, prompts, updates, same_rows)
        elif not same_rows:
            order.restart(self.state.global_step, order.config.prompts_per_step, order.updates_per_batch, same_rows)

    def resume(self, algorithm: Algorithm, checkpoint: Path, fork: Fork | None = None) -> bool:
        """Restores the run from a checkpoint, and returns whether it has any work left."""
        max_steps = self.backend.config.max_steps
        progress, scores_alike = read_progress(checkpoint), not (fork and changes_evaluation(fork.changes))
        progress |= {"patience_used": ()} if fork and fork.changes else {}
        progress["ended_early"] &= scores_alike
        self.unevaluated, target = progress.get("unevaluated"), algorithm.recipe.eval.stop_at_accuracy
        try:
            stored = TrainerState.load_from_json(checkpoint / TRAINER_STATE)
            self.state.global_step, self.state.log_history = stored.global_step, stored.log_history
            accuracies = [line["eval_accuracy"] for line in stored.log_history if "eval_accuracy" in line]
            # The target may have been raised or removed since.
            self.ended_early = progress["ended_early"] and target is not None and accuracies[-1] >= target
            if scores_alike:
                self.best.restore(stored, progress, RunFolder(checkpoint.parent))
            ranks.on_first_rank(lambda: self.folder.link_best(self.best.path))
            if (
                self.ended_early
                or self.best.out_of_patience
                or (progress["step"] == max_steps and not self.unevaluated)
            ):
                load_weights(self.backend.policy, checkpoint)
                return False
            with self.backend.keeping_settings(progress["step"]) if fork else nullcontext():
                self.backend.load(checkpoint, progress["processes"])
            _follow_schedule(self.backend.schedule)
            self._restore_order(algorithm.order, checkpoint, fork)
            algorithm.load(checkpoint, progress["step"])
            if (file := _generators_file(checkpoint)).exists():  # not if the run had fewer processes
                with safe_globals():
                    _set_generators(torch.load(file, weights_only=True), self.backend.policy.device)
        except UserError:
            raise
        except Exception as error:  # an older checkpoint has no checksums, and each reader fails in its own way
            raise UserError(
                f"Cannot resume from {checkpoint}: {' '.join(str(error).split())}. Is it damaged? "
                + ("Resume from another." if fork else "Remove it, to resume from the one before.")
            ) from error
        return True
