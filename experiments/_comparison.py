"""A comparison of estimators on one pretrained model and task, with equal rollouts and a learning rate tuned for each.

Seed 0 runs at every rate, and its last accuracy on validation problems chooses the rate of the other seeds. Test
problems see only a run's last checkpoint. A summary is of the runs that have ended, so it can be read at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from experiments._harness import Experiment, Row, over_seeds, pick
from rl_dlm.analysis.plots import STYLE
from rl_dlm.analysis.runs import elapsed, read_metrics

VALIDATION = ["data.eval_split=validation", "data.max_eval_rows=100"]
FEW_SEEDS = 3
ARMS = {
    "full_block": [],
    "random_block": ["estimator={name: random_block, shared: true, options: {views: 2}}"],
    "trajectory": ["estimator=trajectory"],
    "trajectory_by_entropy": ["estimator={name: trajectory, options: {steps: 1, by_entropy: true}}"],
    "dipod": ["objective.advantage=dipod"],
    "sft_control": [f"objective.advantage={__file__}:best_sample"],
}


def best_sample(rewards: np.ndarray) -> np.ndarray:
    """With these advantages, GRPO's on-policy gradient is that of SFT on each group's best sample."""
    return len(rewards) * (np.arange(len(rewards)) == rewards.argmax())


def warm_start(experiment: Experiment, recipe: str) -> Path:
    return experiment.train("sft", f"{recipe}-sft", f"{recipe}-sft", 0)


def before(experiment: Experiment, recipe: str) -> Row:
    (report,) = experiment.evaluate(recipe, warm_start(experiment, recipe), 0)
    return pick(report, "accuracy", "accuracy_low", "accuracy_high", "n")


def one_run(experiment: Experiment, recipe: str, arm: str, rate: float, seed: int) -> Row:
    settings, name = [*VALIDATION, *ARMS[arm], f"training.learning_rate={rate}"], f"{recipe}-{arm}-{rate}-{seed}"
    folder = experiment.train("train", recipe, name, seed, *settings, model=warm_start(experiment, recipe))
    lines = read_metrics(folder)
    evaluated, clock = [line for line in lines if "eval/accuracy" in line], elapsed(lines)
    (report,) = experiment.evaluate(recipe, folder, seed)
    return pick(report, "accuracy", "accuracy_low", "accuracy_high", "truncated_share") | {
        "steps": [line["step"] for line in evaluated],
        "seconds": [round(clock[line["step"]]) for line in evaluated],
        "validation": [line["eval/accuracy"] for line in evaluated],
        "update_seconds": round(sum(line.get("seconds/update", 0) for line in lines)),
        "evaluation_seconds": round(sum(line["eval/seconds"] for line in evaluated)),
    }


@dataclass(frozen=True)
class Comparison:
    experiment: Experiment
    recipe: str
    rates: Sequence[float]

    def run(self, arm: str, seeds: Sequence[int]) -> None:
        self.experiment.map(before, [(self.recipe,)])
        self.experiment.map(one_run, [(self.recipe, arm, rate, 0) for rate in self.rates])
        self.experiment.map(one_run, [(self.recipe, arm, self._rate(arm), seed) for seed in seeds])

    def _tuning(self, arm: str) -> dict[float, float]:
        runs = {rate: self.experiment.finished(one_run, self.recipe, arm, rate, 0) for rate in self.rates}
        return {rate: run["validation"][-1] for rate, run in runs.items() if run}

    def _rate(self, arm: str) -> float:
        tuning = self._tuning(arm)
        return max(tuning, key=tuning.__getitem__)

    def runs(self) -> dict[str, dict[int, Row]]:
        """Returns each arm's finished runs at its best rate, by seed."""

        def by_seed(arm: str) -> dict[int, Row]:
            job = one_run, self.recipe, arm, self._rate(arm)
            return {seed: run for seed in self.experiment.seeds if (run := self.experiment.finished(*job, seed))}

        return {arm: runs for arm in ARMS if self._tuning(arm) and (runs := by_seed(arm))}

    def summary(self) -> Row:
        """Gives each arm's mean test accuracy under its name, and the rest under `arms`."""
        runs, arms = self.runs(), {}
        ours = runs.get("full_block", {})
        for arm, each in runs.items():
            arms[arm] = {"rate": self._rate(arm), "validation_by_rate": self._tuning(arm), "seeds": list(each)}
            figures = [{"accuracy": run["accuracy"], "seconds": run["seconds"][-1]} for run in each.values()]
            arms[arm] |= over_seeds(figures)
            if arm != "full_block" and (paired := sorted(each.keys() & ours.keys())):
                leads = [ours[seed]["accuracy"] - each[seed]["accuracy"] for seed in paired]
                ratios = [ours[seed]["seconds"][-1] / each[seed]["seconds"][-1] for seed in paired]
                arms[arm] |= {"full_block_lead": over_seeds(leads), "full_block_time_ratio": over_seeds(ratios)}
        falls = [max(run["validation"]) - run["validation"][-1] for run in ours.values()]
        start = self.experiment.finished(before, self.recipe)
        means = {arm: figures["accuracy"]["mean"] for arm, figures in arms.items()}
        summary = {"seeds": list(ours), "before": start and start["accuracy"]}
        return {**summary, **means, "largest_fall": max(falls, default=None), "arms": arms}


@rc_context(STYLE)
def plot(runs: Mapping[str, Mapping[int, Row]], path: Path) -> None:
    """Draws validation accuracy against steps and seconds: a thin line for each seed, and a thick one for the mean.

    Seconds are of the first seeds alone, which every arm has.
    """
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds"), strict=True):
        for index, (arm, by_seed) in enumerate(runs.items()):
            drawn = [run for seed, run in by_seed.items() if key == "steps" or seed < FEW_SEEDS]
            x, y = (np.array([run[name] for run in drawn]) for name in (key, "validation"))
            axes.plot(x.T, y.T, color=f"C{index}", linewidth=0.6, alpha=0.5)
            label = f"{arm} ({len(by_seed)} seed{'s' if len(by_seed) > 1 else ''})"
            axes.plot(x.mean(0), y.mean(0), "o-", color=f"C{index}", markersize=4, label=label)
        axes.set(xlabel={"steps": "step", "seconds": "training seconds"}[key], ylim=(0, 1))
    figure.axes[0].set(ylabel="validation accuracy")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=130)
