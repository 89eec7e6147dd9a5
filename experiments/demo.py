"""The demo over seeds, beside a control whose rewards are shuffled across the batch."""

import json
import random
from contextlib import redirect_stderr
from typing import Any

from experiments._harness import Experiment, Row, evaluations, over_seeds, start
from rl_dlm.demo import run_demo
from rl_dlm.rewards.grader import Grader


def shuffled(completions: list[str], puzzle: list[str], trainer_state: Any, **_: Any) -> list[float | None]:
    """The demo's rewards, dealt to the wrong completions."""
    grader = Grader([{"name": "sudoku", "options": {"partial": True}}])
    rewards = grader.grade([{"puzzle": each} for each in puzzle], completions).total
    random.Random(trainer_state.global_step).shuffle(rewards)
    return rewards


def one_seed(experiment: Experiment, seed: int) -> Row:
    folder = experiment.folder / f"seed-{seed}"
    if not (experiment.keep and (folder / "summary.json").exists()):
        with (experiment.folder / f"seed-{seed}.txt").open("w") as log, redirect_stderr(log):
            run_demo(folder, seed, overwrite=True)
    summary = json.loads((folder / "summary.json").read_text())
    rewards = f"rewards=[{{name: sudoku, weight: 0}}, '{__file__}:shuffled']"
    control = experiment.train("train", str(folder / "recipe.yaml"), f"control-{seed}", seed, rewards)
    return {"before": summary["before"], "after": summary["after"], "control": evaluations(control)[-1]}


if __name__ == "__main__":
    experiment = start("demo-seeds", __doc__, [0, 1, 2])
    experiment.summarise(over_seeds(experiment.map(one_seed, [(seed,) for seed in experiment.seeds])))
