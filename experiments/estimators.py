"""Estimators on tiny models, by what RL learns with each from one warm start.

Arms of one task get the same prompts and the same number of rollouts.
"""

from pathlib import Path

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.plots import plot_runs

SCHEDULE = [
    "training.max_steps=80",
    "training.prompts_per_step=16",
    "training.eval_steps=20",
    "training.warmup_steps=5",
    "data.max_eval_rows=500",
]
PLAIN = "estimator={name: full_block}"
ESTIMATORS = {
    "full_block": [PLAIN],
    "random_block": ["estimator={name: random_block}"],
    "d1": ["estimator={name: mean_field}", "objective.name=token_grpo"],
}
PAIR: dict[str, list[str]] = {"pair": []}
SUMS = [
    "data={task: running_sum}",
    "rewards=[{name: match, options: {partial: true}}]",
    "sampling.max_new_tokens=32",
    # Chosen on validation rows: this model's random-order rollouts are almost never right.
    "sampling.order=confidence",
    "sampling.temperature=1",
    "training.max_steps=100",
]
# For each task: its warm start's recipe and overrides, the overrides of its RL recipe, and its arms.
TASKS = {
    "sudoku": ("sudoku-tiny-sft", [], ["sampling.order=random"], ESTIMATORS | PAIR),
    "running_sum": ("running-sum-tiny-sft", ["eval.stop_at_accuracy=0.3", "training.eval_steps=4"], SUMS, ESTIMATORS),
}


def warm_start(experiment: Experiment, task: str) -> Path:
    return experiment.train("sft", TASKS[task][0], f"{task}/warm-start", 0, *TASKS[task][1])


def one_run(experiment: Experiment, task: str, arm: str, seed: int) -> Row:
    *_, overrides, arms = TASKS[task]
    model = experiment.folder / task / "warm-start"
    folder = experiment.train(
        "train", "sudoku-tiny", f"{task}/{arm}-{seed}", seed, *SCHEDULE, *overrides, *arms[arm], model=model
    )
    curve = evaluations(folder)
    return {"accuracy": curve[-1], "by_evaluation": curve, "seconds": training_seconds(folder)}


def main() -> None:
    experiment = start("estimators", __doc__, range(5))
    experiment.map(warm_start, [(task,) for task in TASKS])
    jobs = [(task, arm, seed) for task, (*_, arms) in TASKS.items() for arm in arms for seed in experiment.seeds]
    results = dict(zip(jobs, experiment.map(one_run, jobs), strict=True))
    summary: Row = {task: {} for task in TASKS}
    for (task, _, seed), result in results.items():
        # Paired by seed with the task's first arm.
        result["difference"] = result["accuracy"] - results[task, next(iter(TASKS[task][3])), seed]["accuracy"]
    for task, (*_, arms) in TASKS.items():
        summary[task] = {arm: over_seeds([results[task, arm, seed] for seed in experiment.seeds]) for arm in arms}
    figures = {"sudoku": ("sudoku", ESTIMATORS | PAIR), "running-sum": ("running_sum", ESTIMATORS)}
    for name, (task, arms) in figures.items():
        runs = [experiment.folder / task / f"{arm}-{seed}" for arm in arms for seed in experiment.seeds]
        plot_runs(runs, experiment.folder / f"{name}.png")
    experiment.summarise({arm: summary["sudoku"][arm]["accuracy"]["mean"] for arm in ESTIMATORS} | summary)


if __name__ == "__main__":
    main()
