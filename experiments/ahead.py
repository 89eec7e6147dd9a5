"""How much of a slow grader's time does `training.batches_ahead: 1` hide? Run it on a quiet machine.

A tiny model trains with a grader that waits, as one in other processes or behind a network does, for as long as an
update takes. The wall clock is of the loop from its first step's start to its last one's end, so it includes the extra
scoring pass, and the batch that is sampled past the end.
"""

import time
from pathlib import Path
from statistics import fmean

from transformers import TrainerCallback

from experiments._harness import Experiment, Row, over_seeds, start
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.data.load import load_rows
from rl_dlm.recipe import load_recipe
from rl_dlm.training.from_recipe import make_parts, resolve

STEPS = 20
ESTIMATORS = {"pair": [], "trajectory": ["estimator=trajectory"]}


def waits(completion_ids: list[list[int]], seconds: float, **_: object) -> list[float]:
    """No two rewards are equal, so the loop in step skips no sample either."""
    time.sleep(seconds)
    return [sum(ids) + index / len(completion_ids) for index, ids in enumerate(completion_ids)]


class Clock(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.started


def _wall_seconds(folder: Path, model: Path, grader_seconds: float, *settings: str) -> float:
    from rl_dlm.training.trainer import DiffusionTrainer

    rewards = f"rewards=[{{name: '{__file__}:waits', options: {{seconds: {grader_seconds}}}}}]"
    fixed = [f"model={model / 'final'}", f"training.output_dir={folder}", f"training.max_steps={STEPS}", rewards]
    recipe = resolve(load_recipe("sudoku-tiny", [*fixed, "training.eval_steps=null", *settings]), "train")
    parts = make_parts(recipe, "train", (load_rows(recipe.data, "train"), []), recipe.model)
    DiffusionTrainer(*parts, [clock := Clock()]).train(overwrite=True)
    return clock.seconds


def one_seed(experiment: Experiment, estimator: str, seed: int) -> Row:
    short = ["training.max_steps=2", "training.eval_steps=null", "data.max_eval_rows=0", "eval.stop_at_accuracy=null"]
    model = experiment.train("sft", "sudoku-tiny-sft", f"model-{seed}", seed, *short)
    folder, settings = experiment.folder / f"{estimator}-{seed}", [f"training.seed={seed}", *ESTIMATORS[estimator]]
    _wall_seconds(folder, model, 0, *settings)
    update = fmean(line["seconds/update"] for line in read_metrics(folder))
    in_step, ahead = (_wall_seconds(folder, model, update, *settings, f"training.batches_ahead={n}") for n in (0, 1))
    return {"update": update, "in_step": in_step, "ahead": ahead, "hidden": (in_step - ahead) / (STEPS * update)}


if __name__ == "__main__":
    experiment = start("ahead", __doc__, [0, 1, 2], arms=list(ESTIMATORS))
    # One run at a time, since they are timed.
    results = {
        arm: [experiment.map(one_seed, [(arm, seed)])[0] for seed in experiment.seeds] for arm in experiment.arms
    }
    experiment.summarise({arm: over_seeds(runs) for arm, runs in results.items()})
