"""Adds the recipe and tables of samples to what transformers' callbacks send to W&B and TensorBoard."""

import html
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import yaml
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback, get_reporting_integration_callbacks

from rl_dlm.errors import printable
from rl_dlm.runs.folder import RunFolder

Records = Sequence[Mapping[str, Any]]
COLUMNS = ["split", "by_task", "prompt", "completion", "reward", "correct", "advantage"]


def _cells(record: Mapping[str, Any]) -> list[Any]:
    def as_text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    return [as_text(record.get(name)) if name in ("prompt", "completion") else record.get(name) for name in COLUMNS]


class Dashboard:
    """Takes more than metrics. Its own methods are called on the first rank alone."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def log_samples(self, step: int, records: Records) -> None:
        raise NotImplementedError


class Wandb(Dashboard, WandbCallback):
    """Keeps one W&B run for a run folder, unless the user's script has started its own."""

    _started: ClassVar[set[str]] = set()
    """The ids of the runs that trainers of this process have started."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        import wandb

        if state.is_world_process_zero:
            stored = self.folder.read_dashboards().get("wandb")
            if wandb.run is not None and wandb.run.id in self._started and wandb.run.id != stored:
                wandb.finish()
            self.folder.write_dashboards({"wandb": self._start(args, stored)})
            described = {"recipe": self.folder.read_recipe(), "forks": self.folder.read_forks()}
            wandb.config.update(described, allow_val_change=True)
        self.setup(args, state, model)

    def setup(self, args: Any, state: Any, model: Any, **others: Any) -> None:
        if state.is_world_process_zero:  # a script may evaluate before it trains
            self._start(args, self.folder.read_dashboards().get("wandb"))
        super().setup(args, state, model, **others)

    def _start(self, args: Any, stored: str | None) -> str:
        """Starts a W&B run unless one is going, and returns its id."""
        import wandb

        if wandb.run is not None:
            return wandb.run.id
        run_id = stored or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        wandb.init(project=os.environ.get("WANDB_PROJECT", args.project), name=args.run_name, id=run_id, resume="allow")
        self._started.add(run_id)
        return run_id

    def log_samples(self, step: int, records: Records) -> None:
        import wandb

        if wandb.run is not None:
            table = wandb.Table(
                columns=["step", *COLUMNS], data=[[step, *_cells(record)] for record in records], allow_mixed_types=True
            )
            wandb.log({"samples": table, "train/global_step": step})


def _verbatim(value: Any) -> str:
    """Writes a value so that TensorBoard, which renders Markdown, shows it as it is."""
    return f"<pre>{html.escape(printable('' if value is None else str(value)))}</pre>"


class TensorBoard(Dashboard, TensorBoardCallback):
    """Writes to the run folder, and on a resume drops the events of the steps that are made again."""

    def on_init_end(self, *_: Any, **__: Any) -> None:
        self.logging_dir = str(self.folder.path / "tensorboard")

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.is_world_process_zero:
            from torch.utils.tensorboard import SummaryWriter

            self.on_train_end(args, state, control)  # closes the writer of an earlier evaluation
            self.tb_writer = SummaryWriter(self.logging_dir, purge_step=state.global_step and state.global_step + 1)
            recipe = yaml.safe_dump(self.folder.read_recipe(), sort_keys=False, allow_unicode=True)
            self.tb_writer.add_text("recipe", _verbatim(recipe), state.global_step)
        super().on_train_begin(args, state, control, **others)

    def log_samples(self, step: int, records: Records) -> None:
        if self.tb_writer is not None:
            rows = ("".join(f"<td>{_verbatim(cell)}</td>" for cell in row) for row in [COLUMNS, *map(_cells, records)])
            self.tb_writer.add_text("samples", f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>", step)


def reporting_callbacks(report_to: Sequence[str], folder: RunFolder) -> list[TrainerCallback]:
    ours = {"wandb": Wandb, "tensorboard": TensorBoard}
    return [
        ours[name](folder) if name in ours else get_reporting_integration_callbacks([name])[0] for name in report_to
    ]
