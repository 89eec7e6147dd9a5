"""RL on a pretrained model: SmolLM2-135M-Instruct learns to sort five digits, from a warm start on the format alone.

Every arm starts from one warm start, and gets the same prompts and as many rollouts. No test problem's digits are in
training, in any order. A second start continues the first, and the summary is of all runs that have ended.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.intervals import share_interval
from rl_dlm.analysis.plots import plot_arms
from rl_dlm.data.load import load_rows
from rl_dlm.recipe import load_recipe

RECIPE = "smollm2-sorting"
# On validation rows, an ELBO collapsed at the recipe's rate.
ELBO = ["sampling.order=random", "training.learning_rate=2e-4"]
ARMS = {
    "default": [],
    "random_block": [*ELBO, "estimator=random_block"],
    "d1": ["sampling.order=confidence", "estimator=mean_field", "objective.name=token_grpo"],
    "sft_control": ["estimator=full_block", f"objective.advantage={__file__}:best_sample"],
    "full_block": [
        *ELBO,
        "estimator={name: full_block, shared: true, options: {views: 2, mirrored: true, focus: 0.4}}",
    ],
}
LABELS = {"default": "trajectory", "d1": "d1's method", "sft_control": "SFT on best samples"}


def best_sample(rewards: np.ndarray) -> np.ndarray:
    """With these advantages, GRPO's on-policy gradient is that of SFT on each group's best sample."""
    return len(rewards) * (np.arange(len(rewards)) == rewards.argmax())


def _ends_only(digits: list[str]) -> list[str]:
    rest = list(digits)
    rest.remove(min(digits))
    rest.remove(max(digits))
    return [min(digits), *rest, max(digits)]


def _one_bubble_pass(digits: list[str]) -> list[str]:
    digits = list(digits)
    for at in range(len(digits) - 1):
        digits[at : at + 2] = sorted(digits[at : at + 2])
    return digits


# Rules that do not solve the task.
RULES: dict[str, Callable[[list[str]], list[str]]] = {
    "copy": list,
    "reverse": lambda digits: digits[::-1],
    "one pass of bubble sort": _one_bubble_pass,
    "smallest first, largest last, the rest as given": _ends_only,
}


def rule_accuracies(split: str) -> dict[str, float]:
    rows = load_rows(load_recipe(RECIPE, [f"data.eval_split={split}"]).data, "eval")
    problems = [[character for character in row["prompt"] if character.isdigit()] for row in rows]
    return {name: fmean(rule(digits) == sorted(digits) for digits in problems) for name, rule in RULES.items()}


def warm_start(experiment: Experiment) -> Path:
    return experiment.train("sft", f"{RECIPE}-sft", "warm-start", 0)


def one_run(experiment: Experiment, arm: str, seed: int) -> Row:
    folder = experiment.train(
        "train", RECIPE, f"{arm}-{seed}", seed, *ARMS[arm], model=experiment.folder / "warm-start"
    )
    curve, rows = evaluations(folder), int(evaluations(folder, "eval/rows")[0])
    over_problems = share_interval(np.arange(rows) < round(curve[-1] * rows)).columns("accuracy")
    return over_problems | {"by_evaluation": curve, "seconds": training_seconds(folder)}


def summarise(experiment: Experiment) -> None:
    files = {arm: sorted(experiment.folder.glob(f"results/one_run-{arm}-*.json")) for arm in ARMS}
    runs = {arm: [json.loads(path.read_text()) for path in paths] for arm, paths in files.items() if paths}
    means = {arm: fmean(run["accuracy"] for run in each) for arm, each in runs.items()}
    validation, test = rule_accuracies("validation"), rule_accuracies("test")
    rule = max(validation, key=validation.__getitem__)
    summary = {"before": next(iter(runs.values()))[0]["by_evaluation"][0], "after": means.pop("default", None)}
    summary |= {"simple_rule": test[rule], **means, "rule": rule, "rules": test}
    experiment.summarise(summary | {"arms": {arm: over_seeds(each) for arm, each in runs.items()}})
    folders = {
        LABELS.get(arm, arm): [experiment.folder / path.stem.removeprefix("one_run-") for path in files[arm]]
        for arm in runs
    }
    plot_arms(folders, experiment.folder / "learning-curves.png", ["eval/accuracy"])


if __name__ == "__main__":
    experiment = replace(start("pretrained", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    experiment.map(warm_start, [()])
    for arm in experiment.arms:
        experiment.map(one_run, [(arm, seed) for seed in experiment.seeds])
        summarise(experiment)
