"""How much of a slow grader's time does `training.batches_ahead: 1` hide? Run it on a quiet machine.

A tiny model trains with a grader that waits, as one in other processes or behind a network does, for as long as an
update takes. Short runs in step and ahead take turns, since a machine's speed drifts. The wall clock includes the extra
scoring pass. It leaves out a run's first step, which samples one batch more when working ahead.
"""

import time
from pathlib import Path
from statistics import fmean

from transformers import TrainerCallback

from experiments._harness import Experiment, Row, over_seeds, start
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.data.load import load_rows
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.build import build_algorithm
from rl_dlm.training.record import run_record
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.trainer import Trainer

TIMED_STEPS = 4
ARMS = {"lora": [], "all_weights": ["lora=null"]}


def waits(completion_ids: list[list[int]], seconds: float, **_: object) -> list[float]:
    """No two rewards are equal, so the loop in step skips no sample either."""
    time.sleep(seconds)
    return [sum(ids) + index / len(completion_ids) for index, ids in enumerate(completion_ids)]


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.step_ends.append(time.perf_counter())


def _timed_run(folder: Path, grader_seconds: float, *settings: str) -> tuple[float, float]:
    """Returns the seconds of a whole step, and of its update."""
    rewards = f"rewards=[{{name: '{__file__}:waits', thread_safe: true, options: {{seconds: {grader_seconds}}}}}]"
    fixed = [f"training.output_dir={folder}", f"training.max_steps={TIMED_STEPS + 1}", "training.eval_steps=null"]
    recipe = resolve(load_recipe("sudoku-tiny", [*fixed, rewards, "data.max_train_rows=200", *settings]), "train")
    rows = Rows(load_rows(recipe.data, "train"), {})
    algorithm = build_algorithm(recipe, "train", rows, Runtime(recipe.model))
    Trainer(algorithm, run_record(recipe, rows), [clock := Clock()]).train(overwrite=True)
    update = fmean(line["seconds/update"] for line in read_metrics(folder)[1:])
    return (clock.step_ends[-1] - clock.step_ends[0]) / TIMED_STEPS, update


def turns(experiment: Experiment, arm: str) -> list[Row]:
    """Takes a turn for each seed. The grader is as slow as the updates of the turn before."""
    short = ["training.max_steps=2", "training.eval_steps=null", "data.max_eval_rows=0", "eval.stop_at_accuracy=null"]
    model = experiment.train("sft", "sudoku-tiny-sft", "model", 0, *short)
    folder, common, rows = experiment.folder / arm, [f"model={model / 'final'}", *ARMS[arm]], []
    _, grader = _timed_run(folder, 0, *common)
    for seed in experiment.seeds:
        runs = {
            lag: _timed_run(folder, grader, *common, f"training.seed={seed}", f"training.batches_ahead={lag}")
            for lag in (seed % 2, 1 - seed % 2)
        }
        (in_step, update), (ahead, _) = runs[0], runs[1]
        rows.append({"grader": grader, "in_step": in_step, "ahead": ahead, "hidden": (in_step - ahead) / grader})
        grader = update
    return rows


if __name__ == "__main__":
    experiment = start("ahead", __doc__, range(30), arms=list(ARMS))
    # One arm at a time, since they are timed.
    experiment.summarise({arm: over_seeds(experiment.map(turns, [(arm,)])[0]) for arm in experiment.arms})
