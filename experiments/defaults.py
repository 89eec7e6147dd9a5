"""The defaults beside their alternatives, one change at a time, on the demo's Sudoku and its validation puzzles."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from experiments._comparison import ARMS as ESTIMATORS
from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.runs import read_metrics

SETTINGS = [
    "data.options={bare: true, train_rows: 10000, validation_rows: 500}",
    "data.eval_split=validation",
    "training.max_steps=120",
    "training.eval_steps=40",
    "training.save_steps=120",
]
ARMS = {
    "default": [],
    "random": ["sampling.order=random"],
    "order_temperature_0.3": ["sampling.order_temperature=0.3"],
    "top_probability": ["sampling.order=top_probability"],
    "confidence": ["sampling.order=confidence"],
    "one_view": ["estimator=full_block"],
    **{arm: ESTIMATORS[arm] for arm in ("random_block", "trajectory", "trajectory_by_entropy")},
    "constant_rate": ["training.lr_scheduler_type=constant"],
    "half_batch": ["training.prompts_per_step=16"],
    "unscaled": ["objective.advantage=mean"],
    "dipod": ["objective.advantage=dipod"],
    "kl": ["objective.kl_weight=0.01"],
}


def warm_start(experiment: Experiment) -> Path:
    return experiment.train("sft", "sudoku-tiny-sft", "warm-start", 0)


def one_run(experiment: Experiment, arm: str, seed: int) -> Row:
    folder = experiment.train(
        "train", "sudoku-tiny", f"{arm}-{seed}", seed, *SETTINGS, *ARMS[arm], model=warm_start(experiment)
    )
    curve, steps = evaluations(folder), [line for line in read_metrics(folder) if "reward" in line]
    return {
        "before": curve[0],
        "accuracy": curve[-1],
        "fall": max(curve) - curve[-1],
        "first_accuracy_of_rollouts": fmean(line["accuracy"] for line in steps[:10]),
        "no_spread_share": fmean(line["no_spread_share"] for line in steps),
        "seconds": training_seconds(folder),
    }


if __name__ == "__main__":
    experiment = replace(start("defaults", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    warm_start(experiment)
    jobs = [(arm, seed) for arm in dict.fromkeys(["default", *experiment.arms]) for seed in experiment.seeds]
    runs, arms = dict(zip(jobs, experiment.map(one_run, jobs), strict=True)), dict[str, list[Row]]()
    for (arm, seed), run in runs.items():
        arms.setdefault(arm, []).append(run | {"difference": run["accuracy"] - runs["default", seed]["accuracy"]})
    experiment.summarise({arm: over_seeds(each) for arm, each in arms.items()})
