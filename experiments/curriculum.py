"""Two curricula beside uniform drawing, at equal rollouts, on easy, middling and hard Sudoku.

Seed 0 runs at every rate, and its last accuracy on validation puzzles chooses each arm's rate.
"""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from experiments._harness import Experiment, Row, evaluations, over_seeds, start
from rl_dlm.analysis.runs import read_metrics, series

RECIPE, TASKS, RATES = "sudoku-tiny-mix", ("easy", "middling", "hard"), (5e-4, 1e-3, 2e-3, 4e-3)
ARMS = {
    "uniform": ["data.curriculum=null"],
    "pass_rate": [],
    "easy_to_hard": [
        "data.curriculum=null",
        "data.task_weights={easy: {0: 2, 240: 0}, middling: 1, hard: {0: 0, 240: 2}}",
    ],
}


def warm_start(experiment: Experiment) -> Path:
    return experiment.train("sft", "sudoku-tiny-sft", "warm-start", 0)


def one_run(experiment: Experiment, arm: str, rate: float, seed: int) -> Row:
    settings = [*ARMS[arm], f"training.learning_rate={rate}", "training.eval_steps=null"]
    settings += [f"data.mix.{index}.eval_split=validation" for index in range(len(TASKS))]
    folder = experiment.train("train", RECIPE, f"{arm}-{rate}-{seed}", seed, *settings, model=warm_start(experiment))
    (report,), lines = experiment.evaluate(RECIPE, folder, seed), read_metrics(folder)
    drawn = {task: sum(series(lines, f"by_task/{task}/rows").values()) for task in TASKS}
    return {
        "validation": evaluations(folder)[-1],
        "accuracy": report["accuracy"],
        **{task: report["by_task"][task]["accuracy"] for task in TASKS},
        **{f"{task}_share": count / sum(drawn.values()) for task, count in drawn.items()},
        "no_spread_share": fmean(series(lines, "no_spread_share").values()),
        "prompts": sum(drawn.values()),
    }


if __name__ == "__main__":
    experiment = replace(start("curriculum", __doc__, [0, 1, 2]), keep=True)
    (before,) = experiment.evaluate(RECIPE, warm_start(experiment), 0)
    summary: Row = {"before": {"accuracy": before["accuracy"]} | {t: before["by_task"][t]["accuracy"] for t in TASKS}}
    runs: dict[str, list[Row]] = {}
    for arm in ARMS:
        tuning = [run["validation"] for run in experiment.map(one_run, [(arm, rate, 0) for rate in RATES])]
        rate = RATES[tuning.index(max(tuning))]
        runs[arm] = experiment.map(one_run, [(arm, rate, seed) for seed in experiment.seeds])
        pairs = zip(runs[arm], runs["uniform"], strict=True)
        figures = over_seeds([run | {"difference": run["accuracy"] - uniform["accuracy"]} for run, uniform in pairs])
        summary[arm] = {"rate": rate, "validation_by_rate": dict(zip(RATES, tuning, strict=True)), **figures}
    experiment.summarise(summary)
