"""MultiTF and MultiBD on running sums, against equal extra teacher forcing and the saved cache pass alone."""

from pathlib import Path

import numpy as np

from experiments._harness import Experiment, Row, evaluations, over_seeds, pick, start
from rl_dlm.analysis.plots import plot_sweep

RECIPE, BASE = "multi-block-tiny", "base-0"
THRESHOLDS = [0.3, 0.5, 0.7, 0.95]
DECODERS = {
    "single block": "{slots: 1}",
    "saved cache pass": "{slots: 2, add_threshold: 1}",
    "2 slots": "{slots: 2}",
    "4 slots": "{slots: 4}",
}
RL = [
    "objective={name: grpo, group_size: 4, advantage: mean}",
    "estimator=trajectory",
    "lora={r: 16}",
    "sampling.temperature=1",
    "sampling.order=top_probability",
    "training.learning_rate=3e-4",
    "training.prompts_per_step=16",
    "training.warmup_steps=5",
    "training.max_steps=60",
    "data.max_eval_rows=0",
]
REWARDS = {"rl": "rewards=[match]", "rl_speed": "rewards=[match, {name: speed, weight: 1}]"}


def curve(experiment: Experiment, model: Path, seed: int, decoder: str) -> list[Row]:
    setting = f"sampling.multi_block={DECODERS[decoder]}"
    rows = experiment.evaluate(RECIPE, model, seed, setting, sweep=("threshold", THRESHOLDS))
    # The paper counts the prompt's pass too.
    return [
        pick(row, "value", "accuracy", "passes", "tokens_per_pass", "seconds")
        | {"with_prefill": 1 / (1 / row["tokens_per_pass"] + 1 / 32)}
        for row in rows
    ]


def train_base(experiment: Experiment) -> None:
    """One for all seeds, since some seeds never leave the plateau on which they only copy digits."""
    base = experiment.train("sft", "running-sum-tiny-sft", BASE, 0)
    if (accuracy := evaluations(base)[-1]) < 0.9:
        raise SystemExit(f"The base model solves {accuracy:.0%} of the task, and the comparison needs 90%.")


def one_seed(experiment: Experiment, seed: int) -> Row:
    base = experiment.folder / BASE
    models = {
        "teacher_forcing": experiment.train(
            "sft", RECIPE, f"teacher_forcing-{seed}", seed, "objective=null", model=base
        ),
        "multi_tf": experiment.train("sft", RECIPE, f"multi_tf-{seed}", seed, model=base),
    }
    result: Row = {name: {d: curve(experiment, model, seed, d) for d in DECODERS} for name, model in models.items()}
    for name, rewards in REWARDS.items():
        model = experiment.train("train", RECIPE, f"{name}-{seed}", seed, *RL, rewards, model=models["multi_tf"])
        result[name] = {"4 slots": curve(experiment, model, seed, "4 slots")}
    # The headline is at the recipe's own setting, which is the paper's: no point was picked from the curves.
    single, multi = result["teacher_forcing"]["single block"][-1], result["multi_tf"]["4 slots"][-1]
    result["headline"] = {
        "tokens_per_pass_ratio": multi["with_prefill"] / single["with_prefill"],
        "ratio_to_saved_cache_pass": multi["with_prefill"]
        / result["teacher_forcing"]["saved cache pass"][-1]["with_prefill"],
        "accuracy_change": multi["accuracy"] - single["accuracy"],
        "seconds_ratio": multi["seconds"] / single["seconds"],
    }
    return result


def mean_point(point: Row, threshold: float) -> Row:
    """A point of a curve over seeds, as `plot_sweep` takes it."""
    row: Row = {key: float(np.mean(cell["values"])) for key, cell in point.items()}
    if len(point["accuracy"]["values"]) > 1:
        row |= {f"accuracy_{edge}": min(max(point["accuracy"][edge], 0), 1) for edge in ("low", "high")}
    return row | {"swept": "threshold", "value": threshold}


def main() -> None:
    experiment = start("multi-block", __doc__, [0, 1, 2])
    experiment.map(train_base, [()])
    results = experiment.map(one_seed, [(seed,) for seed in experiment.seeds])
    summary = over_seeds(results)
    curves = {
        f"{model}, {decoder}": [mean_point(point, value) for point, value in zip(points, THRESHOLDS, strict=True)]
        for model in ("teacher_forcing", "multi_tf", *REWARDS)
        for decoder, points in summary[model].items()
        if decoder == "4 slots" or (model == "teacher_forcing" and decoder != "2 slots")
    }
    plot_sweep(curves, experiment.folder / "curves.png")
    experiment.summarise({key: cell["mean"] for key, cell in summary["headline"].items()} | summary)


if __name__ == "__main__":
    main()
