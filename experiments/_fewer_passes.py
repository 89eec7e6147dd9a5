"""A converted SmolLM2 that solves worked sums learns from its own later steps, beside more supervised training."""

from pathlib import Path

from experiments._harness import FASTEST_DTYPE, Experiment, Row, best_threshold, over_seeds, pace, pick
from rl_dlm.analysis.plots import plot_sweep

RECIPE, TOLERANCE = "smollm2-fewer-passes", 0.02
THRESHOLDS = (0.9, 0.925, 0.95, 0.97, 0.98, 0.99, 0.999)
NO_EVALUATION = [FASTEST_DTYPE, "data.max_eval_rows=0"]
HELD_OUT = ["data.options.validation_rows=150", "data.options.test_rows=280", "data.max_eval_rows=null"]
FIGURES = ("accuracy", "accuracy_low", "accuracy_high", "passes", "tokens_per_pass", "seconds")
BEFORE, CONTROL = ("before", 0), ("more_sft", 0)
CONTROL_STEPS = 1034  # they take about three fifths of the time of a distilled run


def _model(experiment: Experiment, arm: str, seed: int) -> Path:
    causal = experiment.train("sft", "smollm2-sums-causal", "sums-causal", 0, *NO_EVALUATION)
    before = experiment.train("sft", "smollm2-sums-blocks", "sums-blocks", 0, *NO_EVALUATION, model=causal)
    if arm == "before":
        return before
    if arm == "distill":
        return experiment.train("train", RECIPE, f"distill-{seed}", seed, *NO_EVALUATION, model=before)
    # Another seed than the conversion's, whose batches and masks it would otherwise repeat.
    settings = [*NO_EVALUATION, f"training.max_steps={CONTROL_STEPS}", "training.learning_rate=5e-4"]
    return experiment.train("sft", "smollm2-sums-blocks", f"{arm}-{seed}", seed + 1, *settings, model=before)


def _evaluated(experiment: Experiment, folder: Path, split: str, thresholds: tuple[float, ...]) -> list[Row]:
    settings = [*HELD_OUT, FASTEST_DTYPE, f"data.eval_split={split}"]
    rows = experiment.evaluate(RECIPE, folder, 0, *settings, sweep=("threshold", thresholds))
    return [pick(row, "swept", "value", *FIGURES) for row in rows]


def sums_training(experiment: Experiment, arm: str, seed: int) -> Row:
    return pace(_model(experiment, arm, seed))


def sums_validation(experiment: Experiment, arm: str, seed: int) -> list[Row]:
    return _evaluated(experiment, _model(experiment, arm, seed), "validation", THRESHOLDS)


def sums_test(experiment: Experiment, arm: str, seed: int, threshold: float) -> Row:
    (row,) = _evaluated(experiment, _model(experiment, arm, seed), "test", (threshold,))
    return {"threshold": threshold} | pick(row, *FIGURES)


def _against(before: Row, after: Row) -> Row:
    return {
        "tokens_per_pass_ratio": after["tokens_per_pass"] / before["tokens_per_pass"],
        "accuracy_change": after["accuracy"] - before["accuracy"],
        "seconds_ratio": after["seconds"] / before["seconds"],
    }


def summary(experiment: Experiment) -> Row:
    distilled = [("distill", seed) for seed in experiment.seeds]
    rounds = [[BEFORE], [*distilled, CONTROL]]
    trained = {job: row for jobs in rounds for job, row in zip(jobs, experiment.map(sums_training, jobs), strict=True)}
    curves = dict(zip(trained, experiment.map(sums_validation, trained), strict=True))
    least_accuracy = max(row["accuracy"] for row in curves[BEFORE]) - TOLERANCE
    chosen = [(*job, best_threshold(curve, least_accuracy)) for job, curve in curves.items()]
    tests = dict(zip(trained, experiment.map(sums_test, chosen), strict=True))
    rows = {job: trained[job] | test | _against(tests[BEFORE], test) for job, test in tests.items()}
    labelled = {f"{arm}, seed {seed}" if arm == "distill" else arm: curve for (arm, seed), curve in curves.items()}
    plot_sweep(labelled, experiment.folder / "curves.png")
    return {
        "before": rows[BEFORE],
        "distill": over_seeds([rows[job] for job in distilled]),
        "more_sft": rows[CONTROL],
        "validation": labelled,
    }
