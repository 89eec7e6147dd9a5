"""SmolLM2 learns by RL which calculator call answers a word problem, beside the same training with no calculator.

The warm start with the calculator has seen only calls with a random operation. The one without has seen right answers.
Each arm's rate is chosen on validation problems, with seed 0. Test problems see only a run's last checkpoint.
"""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

from experiments._harness import Experiment, Row, over_seeds, pick, start, training_seconds

RECIPE, RATES = "smollm2-calculator", (2.5e-4, 5e-4)
ARMS = {"calculator": [], "unaided": ["turns=null", "data.options.completion=answer"]}
NO_EVALUATION = "data.max_eval_rows=0"


def warm_start(experiment: Experiment, arm: str) -> Path:
    return experiment.train("sft", f"{RECIPE}-sft", f"warm-start-{arm}", 0, *ARMS[arm], NO_EVALUATION)


def kind(sample: Row) -> str:
    """Says how far an episode got towards the right answer."""
    if sample["correct"]:
        return "right"
    messages = sample["completion"]
    if isinstance(messages, str) or len(messages) == 1:
        return "wrong, with no call"
    return "right call, wrong reply" if messages[1]["content"] == sample["answer"] else "wrong call"


def tested(experiment: Experiment, arm: str, folder: Path) -> Row:
    (report,) = experiment.evaluate(RECIPE, folder, 0, *ARMS[arm], "model.dtype=bfloat16")
    samples = map(json.loads, Path(report["generations"]).read_text().splitlines())
    return pick(report, "accuracy", "accuracy_low", "accuracy_high") | {"kinds": Counter(map(kind, samples))}


def trained(experiment: Experiment, arm: str, rate: float, seed: int) -> Path:
    settings = [*ARMS[arm], NO_EVALUATION, f"training.learning_rate={rate}"]
    return experiment.train("train", RECIPE, f"{arm}-{rate}-{seed}", seed, *settings, model=warm_start(experiment, arm))


def before(experiment: Experiment, arm: str) -> Row:
    return tested(experiment, arm, warm_start(experiment, arm))


def validation(experiment: Experiment, arm: str, rate: float) -> float:
    settings = [*ARMS[arm], "model.dtype=bfloat16", "data.eval_split=validation"]
    return experiment.evaluate(RECIPE, trained(experiment, arm, rate, 0), 0, *settings)[0]["accuracy"]


def one_run(experiment: Experiment, arm: str, rate: float, seed: int) -> Row:
    folder = trained(experiment, arm, rate, seed)
    return tested(experiment, arm, folder) | {"seconds": round(training_seconds(folder))}


if __name__ == "__main__":
    experiment = replace(start("tools", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    arms: Row = {}
    for arm in experiment.arms:
        (start_at,) = experiment.map(before, [(arm,)])
        tuning = dict(zip(RATES, experiment.map(validation, [(arm, rate) for rate in RATES]), strict=True))
        rate = max(tuning, key=tuning.__getitem__)
        runs = experiment.map(one_run, [(arm, rate, seed) for seed in experiment.seeds])
        figures = [pick(run, "accuracy", "seconds") | {"gain": run["accuracy"] - start_at["accuracy"]} for run in runs]
        arms[arm] = {"rate": rate, "validation_by_rate": tuning, "before": start_at, **over_seeds(figures)}
        arms[arm]["kinds"] = [run["kinds"] for run in runs]
    headline = {}
    if ours := arms.get("calculator"):
        headline |= {"before": ours["before"]["accuracy"], "after": ours["accuracy"]["mean"]}
    if unaided := arms.get("unaided"):
        headline["without_tools"] = unaided["accuracy"]["mean"]
    experiment.summarise(headline | arms)
