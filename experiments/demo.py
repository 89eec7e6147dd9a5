"""The demo over seeds, beside other runs from the same warm start.

They are SFT on the true solutions for as long as RL takes, RL with its rewards shuffled, and RL one batch ahead.
"""

import json
import random
import time
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.demo import run_demo
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.recipe.resolve import Verb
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


def _seconds_a_step(experiment: Experiment, verb: Verb, demo: Path, steps: int, *settings: str) -> float:
    """Times a short run by its share of a core, so that other work on the machine does not count."""
    wall, cpu = time.perf_counter(), time.process_time()
    short = [*settings, f"training.max_steps={steps}", "data.max_eval_rows=0", "training.eval_steps=null"]
    folder = replace(experiment, keep=False).train(verb, str(demo / "recipe.yaml"), f"{demo.name}-pace", 0, *short)
    return training_seconds(folder) / steps * (time.process_time() - cpu) / (time.perf_counter() - wall)


def equal_time_sft(experiment: Experiment, demo: Path, seed: int) -> Path:
    """Trains the RL run's adapter on its rows, for as many steps as take the RL run's time."""
    settings = ["objective=null", "estimator=full_block", "training.prompts_per_step=64", "training.eval_steps=null"]
    ratio = _seconds_a_step(experiment, "train", demo, 20) / _seconds_a_step(experiment, "sft", demo, 60, *settings)
    steps = round(read_metrics(demo / "rl")[-1]["step"] * ratio)
    settings += [f"training.max_steps={steps}", f"training.save_steps={steps}"]
    return replace(experiment, keep=False).train("sft", str(demo / "recipe.yaml"), f"sft-{seed}", seed, *settings)


def one_batch_ahead(experiment: Experiment, demo: Path, seed: int) -> Path:
    return experiment.train("train", str(demo / "recipe.yaml"), f"ahead-{seed}", seed, "training.batches_ahead=1")


CONTROLS = {control.__name__: control for control in (equal_time_sft, shuffled_rewards, one_batch_ahead)}


def one_seed(experiment: Experiment, seed: int, *controls: str) -> Row:
    folder = experiment.folder / f"seed-{seed}"
    if not (experiment.keep and (folder / "summary.json").exists()):
        with (experiment.folder / f"seed-{seed}.txt").open("w") as log, redirect_stderr(log):
            run_demo(folder, seed, overwrite=True)
    summary = json.loads((folder / "summary.json").read_text())
    result = {"before": summary["before"], "after": summary["after"]}
    for name in controls:
        control = CONTROLS[name](experiment, folder, seed)
        result[name] = {"after": (after := evaluations(control)[-1]), "difference": after - summary["after"]}
        result[name]["steps"] = read_metrics(control)[-1]["step"]
    return result


if __name__ == "__main__":
    experiment = start("demo-seeds", __doc__, [0, 1, 2], arms=list(CONTROLS))
    experiment.summarise(over_seeds(experiment.map(one_seed, [(seed, *experiment.arms) for seed in experiment.seeds])))
