"""The demo over seeds, beside two controls from the same warm start.

One is SFT on the true solutions for as long as the RL run took. The other is RL with its rewards shuffled.
"""

import json
import random
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.demo import run_demo
from rl_dlm.rewards.grader import Grader


def shuffled(completions: list[str], puzzle: list[str], trainer_state: Any, **_: Any) -> list[float | None]:
    """The demo's rewards, dealt to the wrong completions."""
    grader = Grader([{"name": "sudoku", "options": {"partial": True}}])
    rewards = grader.grade([{"puzzle": each} for each in puzzle], completions).total
    random.Random(trainer_state.global_step).shuffle(rewards)
    return rewards


def shuffled_rewards(experiment: Experiment, demo: Path, seed: int) -> Path:
    rewards = f"rewards=[{{name: sudoku, weight: 0}}, '{__file__}:shuffled']"
    return experiment.train("train", str(demo / "recipe.yaml"), f"shuffled-{seed}", seed, rewards)


def equal_time_sft(experiment: Experiment, demo: Path, seed: int) -> Path:
    """Trains the RL run's adapter on its rows. The steps follow from the warm start's pace, so the time is rough."""
    warm_steps = read_metrics(demo / "warm-start")[-1]["step"]
    steps = round(warm_steps * training_seconds(demo / "rl") / training_seconds(demo / "warm-start"))
    settings = ["objective=null", "estimator=full_block", "training.prompts_per_step=64", "training.eval_steps=null"]
    settings += [f"training.max_steps={steps}", f"training.save_steps={steps}"]
    return experiment.train("sft", str(demo / "recipe.yaml"), f"sft-{seed}", seed, *settings)


CONTROLS = {control.__name__: control for control in (equal_time_sft, shuffled_rewards)}


def one_seed(experiment: Experiment, seed: int, *controls: str) -> Row:
    folder = experiment.folder / f"seed-{seed}"
    if not (experiment.keep and (folder / "summary.json").exists()):
        with (experiment.folder / f"seed-{seed}.txt").open("w") as log, redirect_stderr(log):
            run_demo(folder, seed, overwrite=True)
    summary = json.loads((folder / "summary.json").read_text())
    result = {"before": summary["before"], "after": summary["after"], "seconds": training_seconds(folder / "rl")}
    for name in controls:
        control = CONTROLS[name](experiment, folder, seed)
        result[name] = {"after": evaluations(control)[-1], "seconds": training_seconds(control)}
    return result


if __name__ == "__main__":
    experiment = start("demo-seeds", __doc__, [0, 1, 2], arms=list(CONTROLS))
    experiment.summarise(over_seeds(experiment.map(one_seed, [(seed, *experiment.arms) for seed in experiment.seeds])))
